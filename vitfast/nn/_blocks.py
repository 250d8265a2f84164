"""A layer as the encoder sees it. Models keep their originals' module trees, and so their parameter names."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from transformers.models.bert import modeling_bert as bert
from transformers.models.vit import modeling_vit as vit

from vitfast.nn._modules import is_plain


class Branch(NamedTuple):
    """How attention's or the MLP's result rejoins the residual stream, and the norm that belongs to it."""

    projection: nn.Module
    dropout: nn.Module
    norm: nn.Module
    scaling: tuple[nn.Module, ...] = ()  # between dropout and the sum: layer scale, stochastic depth

    def modules(self) -> tuple[nn.Module, ...]:
        return self.projection, self.dropout, self.norm, *self.scaling


class Block(NamedTuple):
    pre_norm: bool
    qkv: tuple[nn.Module, ...]  # three projections, or one that gives all three side by side
    head_width: int
    scale: float
    attention_dropout: float  # zero outside training
    attention: Branch
    expansion: tuple[nn.Module, ...]  # the MLP up to its last projection
    mlp: Branch
    checkpoint: Callable[..., Any] | None = None

    def modules(self) -> tuple[nn.Module, ...]:
        return *self.qkv, *self.attention.modules(), *self.expansion, *self.mlp.modules()


# A layer with a replaced or hooked container has no Block: the encoder calls `layer(hidden, additive_mask)`.
Layer = Block | nn.Module


def bert_block(layer: Any) -> Layer:
    if not (
        is_plain(layer, bert.BertLayer)
        and is_plain(layer.attention, bert.BertAttention)
        and is_plain(attention := layer.attention.self, bert.BertSelfAttention)
        and is_plain(attended := layer.attention.output, bert.BertSelfOutput)
        and is_plain(intermediate := layer.intermediate, bert.BertIntermediate)
        and is_plain(output := layer.output, bert.BertOutput)
        and isinstance(intermediate.intermediate_act_fn, nn.Module)
    ):
        return layer
    return Block(
        pre_norm=False,
        qkv=(attention.query, attention.key, attention.value),
        head_width=attention.attention_head_size,
        scale=attention.scaling,
        attention_dropout=attention.dropout.p if attention.training else 0.0,
        attention=Branch(attended.dense, attended.dropout, attended.LayerNorm),
        expansion=(intermediate.dense, intermediate.intermediate_act_fn),
        mlp=Branch(output.dense, output.dropout, output.LayerNorm),
        checkpoint=_checkpoint_of(layer),
    )


def vit_block(layer: Any) -> Layer:
    if not (
        is_plain(layer, vit.ViTLayer)
        and is_plain(attention := layer.attention, vit.ViTAttention)
        and is_plain(mlp := layer.mlp, vit.ViTMLP)
    ):
        return layer
    return Block(
        pre_norm=True,
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
        head_width=attention.head_dim,
        scale=attention.scaling,
        attention_dropout=attention.attention_dropout if attention.training else 0.0,
        attention=Branch(attention.o_proj, layer.dropout, layer.layernorm_before),
        expansion=(mlp.fc1, mlp.activation_fn),
        mlp=Branch(mlp.fc2, layer.dropout, layer.layernorm_after),
        checkpoint=_checkpoint_of(layer),
    )


def _checkpoint_of(layer: Any) -> Callable[..., Any] | None:
    return layer._gradient_checkpointing_func if layer.gradient_checkpointing and layer.training else None
