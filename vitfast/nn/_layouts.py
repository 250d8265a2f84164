"""Where a call's tokens lie: padded, as the caller gave them, or only those that matter, end to end.

A layout has a `batch` for an interpreter, and `restore`s the result to the caller's shape.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitfast import ops
from vitfast.ops import Batch, Buffer

Rows = Literal["all", "visible", "first"] | Tensor


class Tokens(NamedTuple):
    """One call's input, and which of its results are read."""

    inputs: Mapping[Buffer, Tensor]  # each (B or 1, N, ...)
    shape: tuple[int, int]
    like: Tensor  # has the device and dtype of the residual stream
    mask: Tensor | None
    bias: Tensor | None
    rows: Rows
    pooled_at: int | Tensor


class Encoded(NamedTuple):
    hidden: Tensor  # (B,N,D); its row 0 at least for "first"; (M,D), in row-major order, for a tensor of rows
    first: Tensor  # (B,D), the pooled rows
    positions: Tensor | None = None  # for a tensor of rows, their flat indices into (B,N)
    hidden_states: tuple[Tensor, ...] | None = None  # each layer's input, and the last one's output
    attentions: tuple[Tensor, ...] | None = None
    is_whole: bool = False  # whether `hidden` is (B,N,D) as computed, and `first` a view of it


class Padded:
    """Buffers are (B * N, D) if they are `flat`, and otherwise (B,N,D), for whoever may see them.

    Args:
        may_pick: whether a few launches may be spent on leaving unread rows out of the last layer.
    """

    def __init__(self, tokens: Tokens, flat: bool, may_pick: bool = True) -> None:
        self._tokens, self._flat, self._may_pick = tokens, flat, may_pick
        count, self.longest = tokens.shape
        inputs = {name: _for_each_sequence(x, count) for name, x in tokens.inputs.items()}
        chosen = None
        if flat:
            inputs = {name: x.flatten(0, 1) for name, x in inputs.items()}
            if may_pick and reads_first_rows(tokens):
                chosen = torch.arange(0, count * self.longest, self.longest, device=tokens.like.device)
        mask = None if tokens.mask is None else to_device(tokens.mask, tokens.like.device)
        self.batch = Batch(inputs, count, None, mask, tokens.bias, chosen)

    def restore(self, out: Tensor) -> Encoded:
        _, (count, _), _, _, _, rows, pooled_at = self._tokens
        out = out.view(count, -1, out.shape[1]) if self._flat else out
        first = _pooled(out, pooled_at)
        if isinstance(rows, Tensor):
            positions = to_device(rows.flatten().nonzero().squeeze(1), out.device)
            return Encoded(out.flatten(0, 1).index_select(0, positions), first, positions)
        if rows == "first" and (self._may_pick or not reads_first_rows(self._tokens)):
            out = first[:, None]
            return Encoded(out, out.squeeze(1))
        if (wanted := _wanted(self._tokens)) is None:
            return Encoded(out, first, is_whole=True)
        wanted = to_device(wanted, out.device)[..., None]
        out = out.masked_fill(~wanted, 0)
        return Encoded(out, torch.where(_pooled(wanted, pooled_at), _pooled(out, pooled_at), first))


class Packed:
    """Planned on the host. Fetching a mask from the device is the encoder's one wait for it.

    Args:
        keeps_distances: whether hidden tokens between a sequence's others stay, for a window or a bias.
    """

    def __init__(self, tokens: Tokens, keeps_distances: bool) -> None:
        self._tokens = tokens
        (count, length), device, mask, at = tokens.shape, tokens.like.device, tokens.mask, tokens.pooled_at
        is_picked = isinstance(tokens.rows, Tensor) or tokens.rows == "first"
        picked = tokens.rows if isinstance(tokens.rows, Tensor) else None
        keys, asked = _on_host([None if mask is None else visible_keys(mask), picked], count, length)
        asked = asked if is_picked else keys
        pooled = np.zeros_like(keys)
        pooled[np.arange(count), at.cpu().numpy() if isinstance(at, Tensor) else at] = True
        live = keys | asked | pooled
        if keeps_distances or tokens.bias is not None:
            live = np.logical_or.accumulate(live, 1) & np.logical_or.accumulate(live[:, ::-1], 1)[:, ::-1]
        results = asked | pooled if is_picked else live
        lengths = live.sum(1)
        self.longest, self._pools_asked_rows = int(lengths.max()), bool(asked[pooled].all())

        only_pads = mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
        mask = None if only_pads and not (live & ~keys).any() else mask
        indices = [np.flatnonzero(x) for x in (live, asked, asked[results], pooled[results], results[live])]
        starts = [np.concatenate([[0], counts.cumsum()]) for counts in (lengths, results.sum(1))]
        order = [] if mask is None else [np.argsort(~live, axis=1, kind="stable")[:, : self.longest]]
        taken, self._positions, self._asked, self._pooled, chosen, offsets, chosen_offsets, *places = _send(
            [*indices, *starts, *order], device
        )
        if mask is not None:
            mask = _mask_at(to_device(mask, device), places[0].view(count, -1))
        inputs = {
            name: _for_each_sequence(x, count).flatten(0, 1).index_select(0, taken)
            for name, x in tokens.inputs.items()
        }
        picks = (chosen, chosen_offsets.int()) if len(chosen) < len(taken) else (None, None)
        self.batch = Batch(inputs, count, offsets.int(), mask, tokens.bias, *picks)

    def restore(self, out: Tensor) -> Encoded:
        _, (count, length), _, _, _, rows, pooled_at = self._tokens
        if isinstance(rows, str) and rows == "first":
            out = out[:, None]
            return Encoded(out, out.squeeze(1))
        asked = out if len(self._asked) == len(out) else out.index_select(0, self._asked)
        if isinstance(rows, Tensor):
            return Encoded(asked, out.index_select(0, self._pooled), self._positions)
        blank = asked.new_zeros(count * length, asked.shape[1])
        hidden = blank.index_copy_(0, self._positions, asked).view(count, length, -1)
        first = _pooled(hidden, pooled_at) if self._pools_asked_rows else out.index_select(0, self._pooled)
        return Encoded(hidden, first)


def reads_first_rows(tokens: Tokens) -> bool:
    """Whether nothing is read but the row with which each sequence begins."""
    rows, at = tokens.rows, tokens.pooled_at
    return isinstance(rows, str) and rows == "first" and isinstance(at, int) and at == 0


def visible_keys(mask: Tensor) -> Tensor:
    """(B,N): the keys that some query sees through a 4-D mask."""
    seen = mask if mask.dtype == torch.bool else mask != -math.inf
    return seen[:, 0, 0] if seen.shape[1] == seen.shape[2] == 1 else seen.any(dim=(1, 2))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a tensor reaches a GPU with no wait."""
    if tensor.is_cpu and device.type == "cuda" and ops.may_read_values(tensor):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _for_each_sequence(x: Tensor, count: int) -> Tensor:
    return x if x.shape[0] == count else x.expand(count, *x.shape[1:])


def _wanted(tokens: Tokens) -> Tensor | None:
    if tokens.rows != "visible" or tokens.mask is None:
        return None
    return visible_keys(tokens.mask)[:, -tokens.shape[1] :].expand(tokens.shape)


def _pooled(hidden: Tensor, at: int | Tensor) -> Tensor:
    return hidden[:, at] if isinstance(at, int) else hidden[torch.arange(len(at), device=at.device), at]


def _on_host(rows: list[Tensor | None], count: int, length: int) -> list[np.ndarray]:
    """The keys, all if none are given, and the picked rows, none if none are. In one transfer."""
    given = [tensor.expand(count, length) for tensor in rows if tensor is not None]
    if len(given) == 2 and given[0].device == given[1].device and not given[0].is_cpu:
        return list(torch.stack(given).cpu().numpy())
    arrays = (tensor.cpu().numpy() for tensor in given)
    pairs = zip(rows, (True, False), strict=True)
    return [np.full((count, length), default) if x is None else next(arrays) for x, default in pairs]


def _send(arrays: list[np.ndarray], device: torch.device) -> tuple[Tensor, ...]:
    joined = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int64))
    return to_device(joined, device).split_with_sizes([array.size for array in arrays])


def _mask_at(mask: Tensor, places: Tensor) -> Tensor:
    """`places` is (B, longest): where each sequence's kept tokens were."""
    for dim in (3, 2):
        if mask.shape[dim] > 1:
            mask = mask.take_along_dim(places[:, None].unsqueeze(5 - dim), dim)
    return mask
