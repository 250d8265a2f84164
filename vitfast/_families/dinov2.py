"""DINOv2: pre-norm, with layer scale, and SwiGLU in the largest models."""

from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.dinov2 import modeling_dinov2 as original

from vitfast.nn import Adapter, Block, Branch, Embedded, Encoded, Fused, checkpoint_of, model_output


def dinov2_adapter(modeling: ModuleType, prefix: str) -> Adapter:
    parts = {"": "Layer", "attention": "Attention"}
    # Older versions of transformers split attention in two, and give the weights other names.
    if is_split := hasattr(modeling, prefix + "SelfOutput"):
        parts |= {"attention.attention": "SelfAttention", "attention.output": "SelfOutput"}
    classes = {path: getattr(modeling, prefix + name) for path, name in parts.items()}
    classes["mlp"] = plain_mlp, _ = getattr(modeling, prefix + "MLP"), getattr(modeling, prefix + "SwiGLUFFN")

    def describe(layer: Any) -> Block:
        a, mlp = layer.attention, layer.mlp
        dropouts: tuple[Any, ...] = ()
        expansion: tuple[Any, ...]
        if is_split:
            a, output, dropouts = a.attention, a.output.dense, (a.output.dropout,)
            qkv, head_width, dropout = (a.query, a.key, a.value), a.attention_head_size, a.dropout_prob
        else:
            qkv, output = (a.q_proj, a.k_proj, a.v_proj), a.o_proj
            head_width, dropout = a.head_dim, a.attention_dropout
        if type(mlp) is plain_mlp:
            expansion, contraction = (mlp.fc1,), mlp.fc2
            activation = mlp.activation if is_split else mlp.activation_fn
        elif is_split:
            expansion, activation, contraction = (mlp.weights_in,), F.silu, mlp.weights_out
        else:
            expansion, activation, contraction = (mlp.gate_proj, mlp.up_proj), mlp.act_fn, mlp.down_proj
        return Block(
            pre_norm=True,
            qkv=qkv,
            head_width=head_width,
            scale=a.scaling,
            attention_dropout=dropout if a.training else 0.0,
            attention=Branch(output, layer.norm1, (*dropouts, layer.layer_scale1, layer.drop_path)),
            expansion=expansion,
            halved=is_split and type(mlp) is not plain_mlp,
            activation=activation,
            mlp=Branch(contraction, layer.norm2, (layer.layer_scale2, layer.drop_path)),
            checkpoint=checkpoint_of(layer),
            config=a.config,
        )

    outer = {"encoder": getattr(modeling, prefix + "Encoder")}
    return Adapter("encoder.layer", classes, describe, outer, "layernorm", calls_layers=not is_split)


class LikeDinov2(Fused):
    def _embed(self: Any, pixel_values: Tensor, bool_masked_pos: Tensor | None) -> Embedded:
        return Embedded(self.embeddings(pixel_values, bool_masked_pos=bool_masked_pos))

    def _output(self, encoded: Encoded, embedded: Embedded) -> BaseModelOutputWithPooling:
        return model_output(BaseModelOutputWithPooling, encoded.hidden, encoded.first)


class Dinov2Model(LikeDinov2, original.Dinov2Model):
    _adapter = dinov2_adapter(original, "Dinov2")
