"""The transformer encoder that every model runs on: it lays the tokens out, and gives them to a runner.

It does no work that nobody reads: padding is removed once for all layers, and the last layer computes only
the rows that the caller asks for.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from vitfast import ops
from vitfast.nn._cache import Cache, KeyValueCache
from vitfast.nn._frozen import precision_for
from vitfast.nn._packing import Layout, Turns, packed, padded, to_device, visible_keys
from vitfast.nn._plan import Plan
from vitfast.nn._run_graphs import MOST_TOKENS, graphs_of
from vitfast.nn._run_native import is_short, native_plan, run_native
from vitfast.nn._run_ops import Extras, run_ops

Rows = Literal["all", "visible", "first"] | Tensor


class Encoded(NamedTuple):
    hidden: Tensor  # (B,N,D); (B,1,D) for "first"; (M,D), in row-major order, for a tensor of rows
    first: Tensor  # (B,D), the pooled rows
    positions: Tensor | None = None  # for a tensor of rows, their flat indices into (B,N)
    hidden_states: tuple[Tensor, ...] | None = None  # each layer's input, and the last one's output
    attentions: tuple[Tensor, ...] | None = None


def encode(
    plan: Plan,
    hidden: Tensor,
    mask: Tensor | None = None,
    *,
    rows: Rows = "all",
    pooled_at: int | Tensor = 0,
    bias: Tensor | None = None,
    turns: Mapping[str, Turns] = {},
    head_mask: Tensor | None = None,
    output_attentions: bool = False,
    output_hidden_states: bool = False,
    cache: Cache | None = None,
    checkpoint: Callable[..., Any] | None = None,
    own_mask: Callable[[], Any] | None = None,
) -> Encoded:
    """Run (B,N,D) tokens through a plan's layers.

    Args:
        mask: 4-D, as `ops.attention` takes it. If it is left on the host, nothing waits for the GPU.
        rows: the results that the caller reads. "first" is each sequence's pooled row, which always comes.
            "visible" gives zeros at tokens that the mask hides from every query. A boolean (B,N) picks rows.
        pooled_at: the place of that row, in all sequences or in each.
        bias: added to every layer's scores.
        turns: the (B,N,head width) tables of rotary positions that the layers name.
        head_mask: (heads) or (layers,heads), a factor on the attention weights.
        checkpoint: runs each layer that has no such function of its own.
        own_mask: makes the mask that a refused layer takes. By default that is `mask`, made additive.
    """
    batch, length, _ = hidden.shape
    extras = Extras(
        head_mask, [] if output_attentions else None, [] if output_hidden_states else None, cache, checkpoint
    )
    if plan.refused:
        extras = _for_refused_layers(plan, extras, own_mask or functools.partial(_additive, mask, hidden))
    elif mask is not None and _hides_nothing(mask):
        mask = None
    kind = "picked" if isinstance(rows, Tensor) else "all" if rows == "visible" and mask is None else rows
    wanted = rows if isinstance(rows, Tensor) else None
    if kind == "visible" and mask is not None:
        wanted = visible_keys(mask)[:, -length:].expand(batch, length)
    unwatched = plan.is_tokenwise and not (extras.need_weights or output_hidden_states) and hidden.numel() > 0
    only = pooled_at if unwatched and kind == "first" and isinstance(pooled_at, int) else None

    out = None
    if unwatched and plan.frozen and plan.frozen.cuda_graphs and cache is None and bias is None and not turns:
        out = _from_graph(plan, hidden, mask, only == 0)
    is_ragged = kind != "all" and (mask is not None or only is None) and not ops.needs_grad(bias)
    if out is None and unwatched and is_ragged and cache is None and ops.may_read_values(hidden):
        packing = packed(plan, hidden, mask, bias, turns, wanted, pooled_at)
        out = _run(plan, hidden.flatten(0, 1).index_select(0, packing.live), packing.layout, extras)
        if kind == "first":
            out = out[:, None]
            return Encoded(out, out[:, 0])
        result = out if len(packing.wanted) == len(out) else out.index_select(0, packing.wanted)
        if kind == "picked":
            return Encoded(result, out.index_select(0, packing.pooled), packing.positions)
        blank = result.new_zeros(batch * length, result.shape[1])
        result = blank.index_copy_(0, packing.positions, result).view(batch, length, -1)
        first = (
            _pooled(result, pooled_at) if packing.pools_wanted_rows else out.index_select(0, packing.pooled)
        )
        return Encoded(result, first)

    if out is None:
        layout = padded(
            plan, hidden, mask if mask is None else to_device(mask, hidden.device), bias, turns, only
        )
        out = _run(plan, hidden.flatten(0, 1) if unwatched else hidden, layout, extras)
        out = out.unflatten(0, (batch, -1)) if unwatched else out
    first, positions = _pooled(out, 0 if out.shape[1] == 1 else pooled_at), None
    if kind == "first":
        out = first[:, None]
        first = out[:, 0]
    elif wanted is not None and kind == "visible":
        wanted = to_device(wanted, out.device)[..., None]
        out = out.masked_fill(~wanted, 0)
        first = torch.where(_pooled(wanted, pooled_at), _pooled(out, pooled_at), first)
    elif wanted is not None:
        positions = to_device(wanted.flatten().nonzero().squeeze(1), out.device)
        out = out.flatten(0, 1).index_select(0, positions)
    states, attentions = (
        tuple(found) if found else None for found in (extras.hidden_states, extras.attentions)
    )
    return Encoded(out, first, positions, states, attentions)


def _run(plan: Plan, tokens: Tensor, layout: Layout, extras: Extras) -> Tensor:
    if plan.frozen and not tokens.is_cpu:
        with _in_frozen_precision(plan, tokens):
            return run_ops(plan.layers, plan.final_norm, tokens, layout, extras)
    layers, cache = plan.layers, extras.cache
    is_inference = tokens.is_cpu and not ops.interception() and not plan.needs_grad()
    if is_inference and not ops.needs_grad(tokens, *layout.masks[:1]):
        native = None
        if plan.frozen:
            native = native_plan(plan, precision_for(plan.frozen, tokens))
            layers = native.packed_layers
        elif cache is None and is_short(plan, tokens):
            native = native_plan(plan, None)
        takes_cache = cache is None or (isinstance(cache, KeyValueCache) and not torch.is_grad_enabled())
        if native and native.encoder and tokens.dim() == 2 and takes_cache:
            return run_native(plan, native.encoder, tokens, layout, cache)  # type: ignore[arg-type]
    elif plan.frozen and plan.frozen.precision:
        reason = ops.interception() or "a gradient is needed"
        ops.announce_fallback(f"the layers run in their own dtype, not in {plan.frozen.precision}: {reason}")
    return run_ops(layers, plan.final_norm, tokens, layout, extras)


def _from_graph(plan: Plan, hidden: Tensor, mask: Tensor | None, first_only: bool) -> Tensor | None:
    fits = hidden.is_cuda and hidden.shape[0] * hidden.shape[1] <= MOST_TOKENS and not plan.leaves
    hides_keys = mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
    if not (fits and hides_keys) or ops.interception() or not ops.may_read_values(hidden):
        return None
    if ops.needs_grad(hidden) or plan.needs_grad():
        return None
    with _in_frozen_precision(plan, hidden):
        return graphs_of(plan).run(plan, hidden, mask, first_only)


def _in_frozen_precision(plan: Any, tokens: Tensor) -> Any:
    if plan.frozen.precision == "int8":
        raise ValueError(f"int8 has a kernel for the CPU only, but the model is on {tokens.device}")
    return torch.autocast(tokens.device.type, torch.bfloat16) if plan.frozen.precision else nullcontext()


def _hides_nothing(mask: Tensor) -> bool:
    is_cheap = mask.is_cpu and mask.dtype == torch.bool and mask.shape[2] == 1
    return is_cheap and ops.may_read_values(mask) and bool(mask.all())


def _pooled(hidden: Tensor, at: int | Tensor) -> Tensor:
    return hidden[:, at] if isinstance(at, int) else hidden[torch.arange(len(at), device=at.device), at]


def _for_refused_layers(plan: Plan, extras: Extras, own_mask: Callable[[], Any]) -> Extras:
    for module, reason, _ in plan.refused:
        name = type(module).__name__
        if extras.need_weights or extras.cache is not None:
            raise ValueError(
                f"output_attentions, head_mask and caches need plain layers, but of a {name}, {reason}"
            )
        ops.announce_fallback(f"a {name} runs unfused, and padding is not skipped: {reason}")
    return extras._replace(own_mask=own_mask())


def _additive(mask: Tensor | None, hidden: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    lowest = torch.finfo(ops.autocast_dtype(hidden)).min
    return hidden.new_zeros(mask.shape).masked_fill(~mask.to(hidden.device), lowest)
