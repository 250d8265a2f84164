"""Where a layer's tokens lie: padded, as (B,N,D), or packed end to end, as (tokens,D)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from vitfast import ops


class Padded(NamedTuple):
    mask: Tensor | None
    first_only: bool = False  # only each sequence's first token is a query

    def queries(self, tokens: Tensor) -> Tensor:
        return tokens[:, :1] if self.first_only else tokens

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float, scale: float) -> Tensor:
        """Takes and gives (B,N,H,D)."""
        mask = self.mask[:, :, :1] if self.first_only and self.mask is not None else self.mask
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return ops.attention(q, k, v, mask, dropout_p, scale=scale).transpose(1, 2)


class Packed(NamedTuple):
    mask: Tensor | None
    q_offsets: Tensor
    k_offsets: Tensor
    query_index: Tensor | None = None  # the tokens that are queries, if not all

    def queries(self, tokens: Tensor) -> Tensor:
        return tokens if self.query_index is None else tokens.index_select(0, self.query_index)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float, scale: float) -> Tensor:
        """Takes and gives (tokens,H,D)."""
        return ops.attention_packed(
            q, k, v, self.q_offsets, self.k_offsets, self.mask, dropout_p, scale=scale
        )


class Packing(NamedTuple):
    """The tokens that some wanted row depends on. Its last layer gives the wanted and the first rows."""

    live: Tensor  # flat indices into (B,N)
    inner: Packed
    last: Packed
    positions: Tensor  # flat indices of the wanted rows
    wanted: Tensor  # where those are in the last layer's output

    def to(self, device: torch.device) -> "Packing":
        """From pinned memory, a plan that was made on the host reaches a GPU with no wait."""
        if self.live.device == device:
            return self
        pinned = self.live.is_cpu and device.type == "cuda"
        return tree_map_only(
            Tensor,
            lambda x: (x.contiguous().pin_memory() if pinned else x).to(device, non_blocking=pinned),
            self,
        )


def visible_keys(mask: Tensor) -> Tensor:
    """(B,N): the keys that some query sees through a 4-D mask."""
    return (mask if mask.dtype == torch.bool else mask != -math.inf).any(dim=(1, 2))


def plan_packing(mask: Tensor | None, wanted: Tensor) -> Packing:
    """`wanted` is boolean (B,N). Reading the counts is the encoder's one wait for the device."""
    keys = torch.ones_like(wanted) if mask is None else visible_keys(mask).expand_as(wanted)
    queries = wanted | (torch.arange(wanted.shape[1], device=wanted.device) == 0)
    live = keys | queries
    lengths = torch.stack([live, queries, wanted, keys]).sum(dim=2)
    totals, longest = torch.stack([lengths.sum(dim=1), lengths.amax(dim=1)]).tolist()
    live_count, query_count, wanted_count, key_count = totals
    k_offsets, q_offsets = F.pad(lengths[:2].cumsum(dim=1), (1, 0)).int()

    live_index = _indices(live, live_count)
    query_index = _indices(queries.flatten()[live_index], query_count)
    query_positions = live_index[query_index]
    wanted_index = _indices(wanted.flatten()[query_positions], wanted_count)

    inner_mask = last_mask = None
    only_padding = mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
    if mask is not None and not (only_padding and key_count == live_count):
        columns = _packed_along(mask, 3, live, longest[0])
        inner_mask = _packed_along(columns, 2, live, longest[0])
        last_mask = _packed_along(columns, 2, queries, longest[1])
    return Packing(
        live=live_index,
        inner=Packed(inner_mask, k_offsets, k_offsets),
        last=Packed(last_mask, q_offsets, k_offsets, None if query_count == live_count else query_index),
        positions=query_positions[wanted_index],
        wanted=wanted_index,
    )


def picked(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """`values[rows]`, which need not wait for the device since the encoder has counted the rows."""
    return values.flatten()[_indices(rows, count)]


def _indices(chosen: Tensor, count: int) -> Tensor:
    return torch.nonzero_static(chosen.flatten(), size=count).squeeze(1)


def _packed_along(mask: Tensor, dim: int, kept: Tensor, longest: int) -> Tensor:
    """Move each sequence's kept rows or columns of a mask to the front."""
    if mask.shape[dim] == 1:
        return mask
    order = (~kept).argsort(dim=1, stable=True)[:, None, :longest]
    return mask.take_along_dim(order.unsqueeze(5 - dim), dim)
