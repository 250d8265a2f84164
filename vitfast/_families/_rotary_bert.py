"""The layout of NomicBERT, GTE and Jina v3: post-norm, with rotary positions. They differ in their MLPs."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from vitfast._families._text import ROTARY, bert_embeddings, configured_layers
from vitfast.nn import Adapter, Block, Branch, checkpoint_of


class Mlp(NamedTuple):
    expansion: tuple[nn.Module, ...]
    activation: nn.Module
    contraction: nn.Module
    inner: tuple[nn.Module, ...] = ()


def rotary_bert_adapter(modeling: ModuleType, prefix: str, describe_mlp: Callable[[Any], Mlp]) -> Adapter:
    def describe(layer: Any) -> Block:
        attention, mlp = layer.self_attn, describe_mlp(layer.mlp)
        return Block(
            pre_norm=False,
            qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
            head_width=attention.head_dim,
            scale=attention.scaling,
            attention_dropout=attention.attention_dropout if attention.training else 0.0,
            attention=Branch(
                attention.o_proj, layer.post_attention_layernorm, (layer.post_attention_dropout,)
            ),
            expansion=mlp.expansion,
            activation=mlp.activation,
            inner=mlp.inner,
            mlp=Branch(mlp.contraction, layer.post_mlp_layernorm, (layer.post_mlp_dropout,)),
            rotary=ROTARY,
            checkpoint=checkpoint_of(layer),
            config=attention.config,
        )

    parts = {"": "Layer", "self_attn": "Attention", "mlp": "MLP"}
    classes = {path: getattr(modeling, prefix + name) for path, name in parts.items()}
    embeddings = bert_embeddings(getattr(modeling, prefix + "Embeddings"))
    return Adapter(
        "layers", classes, describe, embeddings=embeddings, calls_layers=False, order=configured_layers
    )
