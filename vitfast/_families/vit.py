"""ViT's layout, which DeiT shares under other class names."""

from types import ModuleType
from typing import Any

from vitfast.nn import Adapter, Block, Branch, checkpoint_of


def vit_adapter(modeling: ModuleType, prefix: str) -> Adapter:
    parts = {"": "Layer", "attention": "Attention", "mlp": "MLP"}
    classes = {path: getattr(modeling, prefix + name) for path, name in parts.items()}
    return Adapter("layers", classes, _describe, final_norm="layernorm")


def _describe(layer: Any) -> Block:
    attention, mlp = layer.attention, layer.mlp
    return Block(
        pre_norm=True,
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
        head_width=attention.head_dim,
        scale=attention.scaling,
        attention_dropout=attention.attention_dropout if attention.training else 0.0,
        attention=Branch(attention.o_proj, layer.layernorm_before, (layer.dropout,)),
        expansion=(mlp.fc1,),
        activation=mlp.activation_fn,
        mlp=Branch(mlp.fc2, layer.layernorm_after, (layer.dropout,)),
        checkpoint=checkpoint_of(layer),
        config=attention.config,
    )
