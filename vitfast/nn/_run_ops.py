"""The runner that goes op by op, with autograd. It is the oracle for the other two.

Tokens are (T,D), or (B,N,D) where somebody watches them. In pre-norm, each residual sum shares a kernel with
the norm after it, so a layer is given its input already `normed`, and applies the next norm to its output.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast import ops
from vitfast.nn._cache import Cache
from vitfast.nn._packing import Layout, Turns
from vitfast.nn._plan import Layer, Norm, Projection, Refused, Rejoin


class Extras(NamedTuple):
    head_mask: Tensor | None = None
    attentions: list[Tensor] | None = None  # filled with each layer's weights
    hidden_states: list[Tensor] | None = None  # filled with each layer's input, and the last one's output
    cache: Cache | None = None
    checkpoint: Callable[..., Any] | None = None
    own_mask: Any = None  # what a refused layer takes

    @property
    def need_weights(self) -> bool:
        return self.attentions is not None or self.head_mask is not None


def run_ops(
    layers: Sequence[Layer | Refused], final_norm: Norm, hidden: Tensor, layout: Layout, extras: Extras
) -> Tensor:
    # Unwatched, a norm writes the dtype that the projections read, and each is spared a cast.
    dtype = ops.autocast_dtype(hidden) if hidden.dim() == 2 else None
    normed, states, last = None, extras.hidden_states, len(layers) - 1
    for index, layer in enumerate(layers):
        if states is not None:
            states.append(hidden)
        if type(layer) is Refused:
            hidden, normed = layer.module(hidden, extras.own_mask), None
            continue
        if (checkpoint := layer.checkpoint or extras.checkpoint) is not None and torch.is_grad_enabled():
            # No norm is carried over, so that a layer keeps one tensor and not two.
            run = functools.partial(_run_layer, layer, index, layout, extras, dtype)
            hidden, normed, weights = checkpoint(run, hidden)
        else:
            following = final_norm if index == last else _leading_norm(layers[index + 1])
            if states is not None:  # the next layer must start from the tensor that is returned
                following = None
            hidden, normed, weights = _run_layer(
                layer, index, layout, extras, dtype, hidden, normed, following
            )
        if extras.attentions is not None:
            extras.attentions.append(weights)
    if states is not None:
        states.append(hidden)
    return normalize(final_norm, hidden) if normed is None else normed


def _run_layer(
    layer: Layer,
    index: int,
    layout: Layout,
    extras: Extras,
    dtype: torch.dtype | None,
    hidden: Tensor,
    normed: Tensor | None = None,
    following: Norm = None,
) -> tuple[Tensor, Tensor | None, Any]:
    is_last = index == len(layout.masks) - 1
    chosen = layout.chosen if is_last else None
    residual = hidden if chosen is None else hidden.index_select(0, chosen)
    if not layer.pre_norm:
        x = hidden if dtype is None or dtype == hidden.dtype else hidden.to(dtype)
        x, weights = _attend(layer, index, layout, extras, x, chosen)
        hidden = _rejoin(layer.attention, x, residual, layer.attention.norm)
        return _rejoin(layer.mlp, _expand(layer, hidden), hidden, layer.mlp.norm), None, weights

    normed = normalize(layer.attention.norm, hidden, dtype) if normed is None else normed
    x, weights = _attend(layer, index, layout, extras, normed, chosen)
    normed, hidden = _rejoin(layer.attention, x, residual, layer.mlp.norm, True, dtype)
    x = _expand(layer, normed)
    if type(following) is not ops.Norm:
        return _rejoin(layer.mlp, x, hidden, None), None, weights
    normed, hidden = _rejoin(layer.mlp, x, hidden, following, True, None if is_last else dtype)
    return hidden, normed, weights


def _attend(
    layer: Layer, index: int, layout: Layout, extras: Extras, x: Tensor, chosen: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if len(layer.qkv) == 1:
        q, k, v = project(layer.qkv[0], x).chunk(3, dim=-1)
        q = q if chosen is None else q.index_select(0, chosen)
    else:
        to_q, to_k, to_v = layer.qkv
        q, k, v = (
            project(to_q, x if chosen is None else x.index_select(0, chosen)),
            project(to_k, x),
            project(to_v, x),
        )
    shape, width, mask, dropout_p = q.shape, layer.head_width, layout.masks[index], layer.attention_dropout
    heads = shape[-1] // width
    if layer.rotary is not None:
        turns = layout.turns[layer.rotary]
        q, k = _turn(q, turns, width, chosen), _turn(k, turns, width, None)

    if (offsets := layout.offsets) is not None:
        q, k, v = q.view(-1, heads, width), k.view(-1, heads, width), v.view(-1, heads, width)
        q_offsets = offsets if chosen is None or layout.chosen_offsets is None else layout.chosen_offsets
        out = ops.attention_packed(q, k, v, q_offsets, offsets, mask, dropout_p, False, layer.scale)
        return out.flatten(1), None

    batch, weights = layout.batch, None
    keys = x.shape[1] if x.dim() == 3 else x.shape[0] // batch
    q = q.view(batch, keys if chosen is None else 1, heads, width).transpose(1, 2)
    k, v = (
        k.view(batch, keys, heads, width).transpose(1, 2),
        v.view(batch, keys, heads, width).transpose(1, 2),
    )
    if extras.cache is not None:
        k, v = extras.cache(index, k, v)
    if extras.need_weights:
        head_mask = extras.head_mask
        if head_mask is not None:
            head_mask = (head_mask[index] if head_mask.dim() == 2 else head_mask)[:, None, None]
        out, weights = ops.attention_with_weights(q, k, v, mask, dropout_p, layer.scale, head_mask)
    else:
        out = ops.model_attention(q, k, v, mask, dropout_p, False, layer.scale)
    return out.transpose(1, 2).reshape(shape), weights


def _turn(x: Tensor, turns: Turns, width: int, chosen: Tensor | None) -> Tensor:
    """Rotary positions, in at least float32: each head's two halves are the two coordinates."""
    cos, sin = ((table if chosen is None else table.index_select(0, chosen))[:, None] for table in turns)
    heads = x.reshape(-1, x.shape[-1] // width, width).to(torch.promote_types(x.dtype, torch.float32))
    first, second = heads.chunk(2, dim=-1)
    return torch.addcmul(heads * cos, torch.cat([-second, first], dim=-1), sin).to(x.dtype).view(x.shape)


def _expand(layer: Layer, x: Tensor) -> Tensor:
    """The MLP up to its last projection."""
    first, activation = layer.expansion[0], layer.activation
    if layer.halved:
        activated, factor = project(first, x).chunk(2, dim=-1)
        y = _activate(activation, activated) * factor
    elif type(first) is ops.Dense and type(activation) is str:
        y = ops.model_linear(x, first.weight, first.bias, activation)
    else:
        y = _activate(activation, project(first, x))
    if len(layer.expansion) == 2:
        y = y * project(layer.expansion[1], x)
    for leaf in layer.inner:
        y = leaf(y)
    return y


def _rejoin(
    branch: Rejoin,
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    keeps_sum: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """norm(residual + branch(x)). If it `keeps_sum`, a pair of that and the sum."""
    projection, _, dropout_p, factor, after = branch
    if type(norm) is ops.Norm and type(projection) is ops.Dense and factor is None and not after:
        x, x_bias = ops.model_linear(x, projection.weight), projection.bias
    else:
        x, x_bias = project(projection, x), None
        if type(norm) is not ops.Norm or factor is not None or after:
            x, dropout_p = F.dropout(x, dropout_p) if dropout_p else x, 0.0
            x = x if factor is None else x * factor
            for leaf in after:
                x = leaf(x)
    if type(norm) is ops.Norm:
        return ops.add_layer_norm(
            x, residual, *norm, x_bias=x_bias, dropout_p=dropout_p, prenorm=keeps_sum, out_dtype=dtype
        )
    total = x + residual
    return (normalize(norm, total), total) if keeps_sum else normalize(norm, total)


def project(projection: Projection, x: Tensor) -> Tensor:
    return (
        ops.model_linear(x, projection.weight, projection.bias)
        if type(projection) is ops.Dense
        else projection(x)
    )


def normalize(norm: Norm, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if type(norm) is ops.Norm:
        return ops.add_layer_norm(x, None, *norm, out_dtype=dtype)
    return x if norm is None else norm(x)


def _activate(activation: str | Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return (ops.ACTIVATIONS[activation] if isinstance(activation, str) else activation)(x)


def _leading_norm(layer: Layer | Refused) -> Norm:
    return layer.attention.norm if type(layer) is Layer and layer.pre_norm else None
