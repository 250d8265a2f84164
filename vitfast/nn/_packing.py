"""Where a call's tokens lie: padded, as (B,N), or packed end to end with only those that matter."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitfast import ops
from vitfast.nn._plan import Layer, Plan

Turns = tuple[Tensor, Tensor]  # the cosines and sines of rotary positions


class Layout(NamedTuple):
    batch: int
    masks: list[Tensor | None]  # for each layer, by a token's place in its sequence
    turns: Mapping[str, Turns]  # each (tokens, head width)
    offsets: Tensor | None = None  # int32, where each sequence starts, if they are packed
    chosen: Tensor | None = None  # the tokens that the last layer computes, if not all
    chosen_offsets: Tensor | None = None


class Packing(NamedTuple):
    layout: Layout
    live: Tensor  # flat indices into (B,N) of the tokens that some wanted row depends on
    positions: Tensor  # flat indices of the wanted rows
    wanted: Tensor  # where those are in the last layer's output
    pooled: Tensor  # and where each sequence's pooled row is
    pools_wanted_rows: bool


def visible_keys(mask: Tensor) -> Tensor:
    """(B,N): the keys that some query sees through a 4-D mask."""
    seen = mask if mask.dtype == torch.bool else mask != -math.inf
    return seen[:, 0, 0] if seen.shape[1] == seen.shape[2] == 1 else seen.any(dim=(1, 2))


def padded(
    plan: Plan,
    hidden: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    turns: Mapping[str, Turns],
    only: int | None,
) -> Layout:
    """`only` is the one row of each sequence that the last layer computes."""
    batch, length, _ = hidden.shape
    masks, chosen = _layer_masks(plan, hidden, mask, bias), None
    if only is not None:
        only = only if only >= 0 else only + length
        chosen = torch.arange(only, batch * length, length, device=hidden.device)
        if masks[-1] is not None and masks[-1].shape[2] > 1:
            masks[-1] = masks[-1][:, :, only : only + 1]
    return Layout(batch, masks, _at_tokens(turns, batch, None), None, chosen)


def packed(
    plan: Plan,
    hidden: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    turns: Mapping[str, Turns],
    wanted: Tensor | None,
    pooled_at: int | Tensor,
) -> Packing:
    """Planned on the host. Fetching a mask from the device is the encoder's one wait for it."""
    batch, length, _ = hidden.shape
    keys, asked = _on_host([None if mask is None else visible_keys(mask), wanted], batch, length)
    anchors = np.zeros_like(keys)
    anchors[np.arange(batch), pooled_at.cpu().numpy() if isinstance(pooled_at, Tensor) else pooled_at] = True
    queries = asked | anchors
    live = keys | queries
    lengths = live.sum(axis=1), queries.sum(axis=1)
    indices = [
        np.flatnonzero(rows) for rows in (live, asked, asked[queries], anchors[queries], queries[live])
    ]
    offsets = [np.concatenate([[0], counts.cumsum()]) for counts in lengths]

    only_padding = mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
    if only_padding and not (live & ~keys).any():
        mask = None
    masks = _layer_masks(plan, hidden, mask if mask is None else to_device(mask, hidden.device), bias)
    orders = []  # each sequence's kept tokens first
    if any(mask is not None for mask in masks):
        pairs = zip((live, queries), lengths, strict=True)
        orders = [np.argsort(~rows, axis=1, kind="stable")[:, : counts.max()] for rows, counts in pairs]

    sent = _send([*indices, *offsets, *orders], hidden.device)
    live_index, positions, wanted_index, pooled, chosen, k_offsets, q_offsets = sent[:7]
    if orders:
        masks = _packed_masks(masks, *(order.view(batch, -1) for order in sent[7:]))
    layout = Layout(batch, masks, _at_tokens(turns, batch, live_index), k_offsets.int())
    if len(chosen) < len(live_index):
        layout = layout._replace(chosen=chosen, chosen_offsets=q_offsets.int())
    return Packing(layout, live_index, positions, wanted_index, pooled, bool(asked[anchors].all()))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a tensor reaches a GPU with no wait."""
    if tensor.is_cpu and device.type == "cuda" and ops.may_read_values(tensor):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _on_host(rows: list[Tensor | None], batch: int, length: int) -> list[np.ndarray]:
    """The keys, all if none are given, and the wanted rows, none if none are. In one transfer."""
    given = [tensor.expand(batch, length) for tensor in rows if tensor is not None]
    if len(given) == 2 and given[0].device == given[1].device and not given[0].is_cpu:
        return list(torch.stack(given).cpu().numpy())
    arrays = (tensor.cpu().numpy() for tensor in given)
    pairs = zip(rows, (True, False), strict=True)
    return [
        np.full((batch, length), default) if tensor is None else next(arrays) for tensor, default in pairs
    ]


def _send(arrays: list[np.ndarray], device: torch.device) -> tuple[Tensor, ...]:
    joined = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int64))
    return to_device(joined, device).split_with_sizes([array.size for array in arrays])


def _layer_masks(plan: Plan, hidden: Tensor, mask: Tensor | None, bias: Tensor | None) -> list[Tensor | None]:
    """`mask` and `bias` with each layer's causality and window. Layers of one pattern share one mask."""
    if bias is not None:
        mask = bias if mask is None else _hiding(bias, mask) if mask.dtype == torch.bool else bias + mask
    made: dict[Any, Tensor | None] = {(False, None): None if mask is None else ops.shared_mask(mask)}
    if not plan.has_patterns:
        return [made[False, None]] * len(plan.layers)
    patterns = [layer.pattern if isinstance(layer, Layer) else (False, None) for layer in plan.layers]
    length = hidden.shape[1]
    for causal, window in patterns:
        if (causal, window) in made:
            continue
        reach = length if window is None else window
        if not causal and reach >= length - 1:
            made[causal, window] = made[False, None]
            continue
        band = torch.ones(1, 1, length, length, dtype=torch.bool, device=hidden.device)
        band = band.tril(0 if causal else reach).triu(-reach)
        made[causal, window] = ops.shared_mask(band if mask is None else _hiding(mask, band))
    return [made[pattern] for pattern in patterns]


def _hiding(mask: Tensor, visible: Tensor) -> Tensor:
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)


def _packed_masks(masks: list[Tensor | None], live: Tensor, queries: Tensor) -> list[Tensor | None]:
    def along(mask: Tensor, dim: int, order: Tensor) -> Tensor:
        return mask if mask.shape[dim] == 1 else mask.take_along_dim(order[:, None].unsqueeze(5 - dim), dim)

    columns = {id(mask): mask for mask in masks if mask is not None}
    columns = {key: along(mask, 3, live) for key, mask in columns.items()}
    inner = {key: ops.shared_mask(along(mask, 2, live)) for key, mask in columns.items()}
    last = None if masks[-1] is None else along(columns[id(masks[-1])], 2, queries)
    return [*(inner.get(id(mask)) for mask in masks[:-1]), last]


def _at_tokens(turns: Mapping[str, Turns], batch: int, live: Tensor | None) -> dict[str, Turns]:
    def rows(table: Tensor) -> Tensor:
        table = table.expand(batch, -1, -1).flatten(0, 1)
        return table if live is None else table.index_select(0, live)

    return {name: (rows(cos), rows(sin)) for name, (cos, sin) in turns.items()}
