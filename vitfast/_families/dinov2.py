"""DINOv2: pre-norm, with layer scale, and SwiGLU in the largest models."""

from typing import Any

from torch.nn import functional as F
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.dinov2 import modeling_dinov2 as original

from vitfast.nn import Adapter, Block, Branch, Embedded, Encoded, Fused, checkpoint_of

_CLASSES = {"": original.Dinov2Layer, "attention": original.Dinov2Attention}
_CLASSES |= {"mlp": (original.Dinov2MLP, original.Dinov2SwiGLUFFN)}
# Older versions of transformers split attention in two, and give the weights other names.
if _IS_SPLIT := hasattr(original, "Dinov2SelfOutput"):
    _CLASSES |= {
        "attention.attention": original.Dinov2SelfAttention,
        "attention.output": original.Dinov2SelfOutput,
    }


def _describe(layer: Any) -> Block:
    dropouts: tuple[Any, ...] = ()
    expansion: tuple[Any, ...]
    a, mlp = layer.attention, layer.mlp
    if _IS_SPLIT:
        a, output, dropouts = a.attention, a.output.dense, (a.output.dropout,)
        qkv, head_width, dropout = (a.query, a.key, a.value), a.attention_head_size, a.dropout_prob
    else:
        qkv, head_width, dropout, output = (
            (a.q_proj, a.k_proj, a.v_proj),
            a.head_dim,
            a.attention_dropout,
            a.o_proj,
        )
    if type(mlp) is original.Dinov2MLP:
        expansion, activation, contraction = (
            (mlp.fc1,),
            mlp.activation if _IS_SPLIT else mlp.activation_fn,
            mlp.fc2,
        )
    elif _IS_SPLIT:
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
        halved=activation is F.silu,
        activation=activation,
        mlp=Branch(contraction, layer.norm2, (layer.layer_scale2, layer.drop_path)),
        checkpoint=checkpoint_of(layer),
        config=a.config,
    )


class Dinov2Model(Fused, original.Dinov2Model):
    _adapter = Adapter(
        "encoder.layer",
        _CLASSES,
        _describe,
        {"encoder": original.Dinov2Encoder},
        "layernorm",
        calls_layers=not _IS_SPLIT,
    )

    def _embed(self, pixel_values: Any, bool_masked_pos: Any) -> Embedded:
        return Embedded(self.embeddings(pixel_values, bool_masked_pos=bool_masked_pos))

    def _output(self, encoded: Encoded) -> Any:
        return BaseModelOutputWithPooling(last_hidden_state=encoded.hidden, pooler_output=encoded.first)
