"""The transformer encoder that every model runs on, pre- or post-norm.

It does no work that nobody reads: padding is removed once for all layers, and the last layer computes only
the rows that the caller asks for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from vitfast.nn._blocks import Block, Layer
from vitfast.nn._modules import is_tokenwise
from vitfast.nn._packing import Packed, Padded, plan_packing, visible_keys
from vitfast.nn._sublayers import expand, normalize, project, project_qkv, rejoin
from vitfast.ops import announce_fallback, attention_with_weights, autocast_dtype, may_read_values
from vitfast.ops._ladder import Spare

Rows = Literal["all", "visible", "first"] | Tensor

# (layer, k, v) -> (k, v), each (B,N,H,D): stores a layer's keys and values, and adds earlier ones.
Cache = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Encoded(NamedTuple):
    hidden: Tensor  # (B,N,D); (B,1,D) for "first"; (M,D), in row-major order, for a tensor of rows
    first: Tensor  # (B,D)
    positions: Tensor | None = None  # for a tensor of rows, their flat indices into (B,N)
    hidden_states: tuple[Tensor, ...] | None = None  # each layer's input, and the last one's output
    attentions: tuple[Tensor, ...] | None = None


class _Extras(NamedTuple):
    """The options that need every token, in its padded place."""

    head_mask: Tensor | None = None
    output_attentions: bool = False
    output_hidden_states: bool = False
    cache: Cache | None = None

    @property
    def need_weights(self) -> bool:
        return self.output_attentions or self.head_mask is not None


def encode(
    layers: Sequence[Layer],
    hidden: Tensor,
    mask: Tensor | None = None,
    *,
    rows: Rows = "all",
    final_norm: nn.Module | None = None,
    head_mask: Tensor | None = None,
    output_attentions: bool = False,
    output_hidden_states: bool = False,
    cache: Cache | None = None,
) -> Encoded:
    """Run (B,N,D) tokens through the layers.

    Args:
        mask: 4-D, as `ops.attention` takes it; see `attention_mask_4d`. If it is left on the host,
            packing is planned there, and nothing waits for the GPU.
        rows: the results that the caller reads. "visible" gives zeros at the tokens that the mask hides
            from every query. A boolean (B,N) tensor picks rows. Each sequence's first row always comes too.
        head_mask: (heads) or (layers,heads), a factor on the attention weights.
    """
    extras = _Extras(head_mask, output_attentions, output_hidden_states, cache)
    batch, length, _ = hidden.shape
    kind = "picked" if isinstance(rows, Tensor) else "all" if rows == "visible" and mask is None else rows
    wanted = rows if isinstance(rows, Tensor) else None
    if kind == "visible" and mask is not None:
        wanted = visible_keys(mask)[:, -length:].expand(batch, length)
    may_skip = kind != "all" and hidden.numel() > 0 and _nobody_watches(layers, final_norm, extras)

    if may_skip and (mask is not None or wanted is not None) and may_read_values(hidden):
        if wanted is None:
            wanted = (hidden if mask is None else mask).new_zeros(batch, length, dtype=torch.bool)
        packing = plan_packing(None if mask is None else mask.to(wanted.device), wanted).to(hidden.device)
        tokens = hidden.flatten(0, 1).index_select(0, packing.live)
        out, _, _ = _run(layers, final_norm, tokens, packing.inner, packing.last, extras)
        first = out.index_select(0, packing.last.q_offsets[:-1])
        if kind == "first":
            return Encoded(first[:, None], first)
        picked = out.index_select(0, packing.wanted)
        if kind == "picked":
            return Encoded(picked, first, packing.positions)
        spread = picked.new_zeros(batch * length, picked.shape[1]).index_copy(0, packing.positions, picked)
        return Encoded(spread.unflatten(0, (batch, length)), first)

    mask, wanted = (None if tensor is None else tensor.to(hidden.device) for tensor in (mask, wanted))
    last = Padded(mask, first_only=may_skip and kind == "first")
    out, hidden_states, attentions = _run(layers, final_norm, hidden, Padded(mask), last, extras)
    first, positions = out[:, 0], None
    if wanted is None:
        out = out[:, :1] if kind == "first" else out
    elif kind == "visible":
        out = out.masked_fill(~wanted[..., None], 0)
    else:
        positions = wanted.flatten().nonzero().squeeze(1)
        out = out.flatten(0, 1).index_select(0, positions)
    return Encoded(out, first, positions, hidden_states, attentions)


def attention_mask_4d(mask: Tensor | None, hidden: Tensor) -> Tensor | None:
    """A model's `attention_mask`: (B,keys) or (B,queries,keys), nonzero to attend, or 4-D and ready."""
    if mask is None or mask.dim() == 4:
        return mask
    batch, length, _ = hidden.shape
    if mask.shape[1:] not in ((length,), (length, length)) or mask.shape[0] not in (1, batch):
        raise ValueError(
            f"attention_mask must have shape ({batch}, {length}) or ({batch}, {length}, {length}), "
            f"not {tuple(mask.shape)}"
        )
    mask = mask.bool()
    return mask[:, None, None] if mask.dim() == 2 else mask[:, None]


def _nobody_watches(layers: Sequence[Layer], final_norm: nn.Module | None, extras: _Extras) -> bool:
    if not layers or extras.need_weights or extras.output_hidden_states or extras.cache is not None:
        return False
    if final_norm is not None and not is_tokenwise(final_norm):
        return False
    return all(isinstance(layer, Block) and all(is_tokenwise(m) for m in layer.modules()) for layer in layers)


def _run(
    layers: Sequence[Layer],
    final_norm: nn.Module | None,
    hidden: Tensor,
    inner: Padded | Packed,
    last: Padded | Packed,
    extras: _Extras,
) -> tuple[Tensor, tuple[Tensor, ...] | None, tuple[Tensor, ...] | None]:
    hidden_states, attentions, normed = [hidden] if extras.output_hidden_states else [], [], None
    spare = None if torch.is_grad_enabled() else Spare()
    for index, layer in enumerate(layers):
        is_last = index == len(layers) - 1
        if not isinstance(layer, Block):
            hidden, normed = _call_layer(layer, hidden, inner.mask, extras), None
        else:
            run = functools.partial(_run_block, layer, index, last if is_last else inner, extras)
            if layer.checkpoint is not None and torch.is_grad_enabled():
                # No norm is carried over, so that a layer keeps one tensor and not two.
                (hidden, _, weights), normed = layer.checkpoint(run, hidden), None
            else:
                next_norm = final_norm if is_last else _leading_norm(layers[index + 1])
                hidden, normed, weights = run(hidden, normed, next_norm, is_last, spare)
            if extras.output_attentions:
                attentions.append(weights)
        if extras.output_hidden_states:
            hidden_states.append(hidden)

    if final_norm is not None:
        hidden = normalize(final_norm, hidden) if normed is None else normed
    return hidden, tuple(hidden_states) or None, tuple(attentions) or None


def _leading_norm(layer: Layer) -> nn.Module | None:
    return layer.attention.norm if isinstance(layer, Block) and layer.pre_norm else None


def _run_block(
    block: Block,
    index: int,
    tokens: Padded | Packed,
    extras: _Extras,
    hidden: Tensor,
    normed: Tensor | None = None,
    next_norm: nn.Module | None = None,
    is_output: bool = False,
    spare: Spare | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """One layer. In pre-norm, each residual sum shares a kernel with the norm that follows it, so a layer
    is given its input already `normed` and applies `next_norm` to its output."""
    dtype = autocast_dtype(hidden)  # of what the projections read, written directly instead of cast by each
    if spare is not None and not all(is_tokenwise(m) for m in (*block.expansion[2:], block.mlp.projection)):
        spare = None  # a hook may keep its input
    if not block.pre_norm:
        x, weights = _attend(block, index, tokens, extras, hidden.to(dtype))
        hidden, _ = rejoin(block.attention, x, tokens.queries(hidden), block.attention.norm, False)
        hidden, _ = rejoin(block.mlp, expand(block.expansion, hidden, spare), hidden, block.mlp.norm, False)
        return hidden, None, weights

    normed = normalize(block.attention.norm, hidden, dtype) if normed is None else normed
    x, weights = _attend(block, index, tokens, extras, normed)
    hidden, normed = rejoin(block.attention, x, tokens.queries(hidden), block.mlp.norm, True, dtype)
    assert normed is not None
    x = expand(block.expansion, normed, spare)
    hidden, normed = rejoin(block.mlp, x, hidden, next_norm, True, None if is_output else dtype)
    return hidden, normed, weights


def _attend(
    block: Block, index: int, tokens: Padded | Packed, extras: _Extras, x: Tensor
) -> tuple[Tensor, Tensor | None]:
    if len(block.qkv) == 1:
        q, k, v = project(block.qkv[0], x).chunk(3, dim=-1)
        q = tokens.queries(q)
    else:
        q, k, v = project_qkv(block.qkv, x, tokens.queries(x))
    q, k, v = (projected.unflatten(-1, (-1, block.head_width)) for projected in (q, k, v))
    if extras.cache is not None:
        k, v = extras.cache(index, k, v)
    if not extras.need_weights:
        return tokens.attend(q, k, v, block.attention_dropout, block.scale).flatten(-2), None

    head_mask = extras.head_mask
    if head_mask is not None:
        head_mask = (head_mask[index] if head_mask.dim() == 2 else head_mask)[:, None, None]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, weights = attention_with_weights(
        q, k, v, tokens.mask, block.attention_dropout, block.scale, head_mask
    )
    return out.transpose(1, 2).flatten(-2), weights


def _call_layer(layer: nn.Module, hidden: Tensor, mask: Tensor | None, extras: _Extras) -> Tensor:
    reason = f"a {type(layer).__name__}, or a container in it, is hooked or replaced"
    if extras.need_weights or extras.cache is not None:
        raise ValueError(f"output_attentions, head_mask and caches need plain layers, but {reason}")
    announce_fallback(f"{reason}, so it runs unfused and padding is not skipped")
    if mask is not None and mask.dtype == torch.bool:
        mask = hidden.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(autocast_dtype(hidden)).min)
    return layer(hidden, mask)
