"""Attention on the GPU: launches the kernels of triton_forward.py, triton_backward.py and triton_masks.py."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops import _library
from vitfast.ops._attention import triton_masks
from vitfast.ops._attention.problem import Attention
from vitfast.ops._attention.sharing import once_for_mask
from vitfast.ops._attention.triton_backward import attention_grad_kv, attention_grad_q
from vitfast.ops._attention.triton_forward import attention_forward
from vitfast.ops._attention.triton_tiles import MASK_UNIT, PLANES, Kind
from vitfast.ops._dropout import keep_scale, threshold
from vitfast.ops._triton import device
from vitfast.ops._triton.sizes import ceil_div, next_power_of_2, strided
from vitfast.ops._triton.table import operands_of, precision_of, tiles_for

_NO_MASK_LAYOUT: tuple[int, ...] = (0,) * 5
_UNIT: int = MASK_UNIT.value


def forward(problem: Attention, out: Tensor, stats: Tensor) -> None:
    q, k, v = problem[:3]
    _Launcher(problem).launch(attention_forward, q, strided(q), strided(k), strided(v), strided(out), stats)


def backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grads: tuple[Tensor, Tensor, Tensor]
) -> None:
    launcher, terms = _Launcher(problem), _library.empty(stats.shape, stats)
    inputs, upstream = [strided(tensor) for tensor in problem[:3]], strided(grad_out)
    grad_q, grad_k, grad_v = map(strided, grads)
    launcher.launch(attention_grad_q, problem.q, *inputs, strided(out), upstream, grad_q, stats, terms)
    launcher.launch(attention_grad_kv, problem.k, *inputs, upstream, grad_k, grad_v, stats, terms)


class _Launcher:
    """Prepares a problem's mask, and holds the arguments with which each of the three kernels ends."""

    def __init__(self, problem: Attention) -> None:
        q, k, _, _, q_offsets, k_offsets, seed, dropout_p, causal, scale = problem[:10]
        _, self.heads, queries, width = q.shape
        self.gpu, self.sequences = device.gpu_of(q.device), problem.sequences
        self.operands = operands_of(q.dtype) + " wide" * (width > 64)

        mask, keys, packed = problem.broadcast_mask(), k.shape[2], q_offsets is not None
        by_row = mask is not None and mask.stride(3) == 0
        # Lists are as long as the mask's rows, so one that broadcasts over packed keys would be huge.
        listed = mask is not None and (mask.stride(2) == 0 or queries == 1) and not (packed and by_row)
        additive = mask is not None and mask.dtype != torch.bool
        self.kind = Kind(
            width=width,
            channels=max(16, next_power_of_2(width)),
            packed=packed,
            causal=causal,
            dropout=seed is not None,
            listed=listed,
            masked=mask is not None and not listed,
            by_row=by_row and not listed,
            additive=additive,
            natural=additive or scale < 1e-30,
            precision=precision_of(q.dtype),
        )

        mask_argument, mask_layout, hashes = None, _NO_MASK_LAYOUT, None
        if mask is not None:
            mask_argument, mask_layout = (self._list_keys if listed else self._survey)(problem, mask)
        if seed is not None and not listed:
            hashes = _library.empty((keys,), seed)
            programs = ceil_div(keys, triton_masks.CHUNK)
            self.gpu.launch(triton_masks.attention_hash_keys, programs, hashes, seed, keys)
        self.arguments = (
            *(q_offsets, k_offsets, mask_argument, hashes, seed),
            *(self.sequences, self.heads, queries, keys, *mask_layout),
            *(threshold(dropout_p), keep_scale(dropout_p), scale, self.kind),
        )

    def launch(self, kernel: Any, owned: Tensor, *tensors: Any) -> None:
        """A program for each head and tile of the tokens of `owned`."""
        tiles = tiles_for(kernel.__name__, self.operands, self.gpu.architecture, self._variant())
        programs = self._tiles(owned.shape[2], tiles.owned) * self.heads
        self.gpu.launch(
            kernel,
            programs,
            *(*tensors, *self.arguments, tiles),
            warps=tiles.warps,
            stages=tiles.stages,
            registers=tiles.registers,
        )

    def _variant(self) -> str:
        kind = self.kind
        return "full mask" if kind.masked else "key mask" if kind.listed else "dropout" * kind.dropout

    def _tiles(self, tokens: int, size: int) -> int:
        if self.kind.packed and self.sequences:
            return tokens // size + self.sequences  # enough however the tokens are divided
        return ceil_div(tokens, size) * self.sequences

    def _list_keys(self, problem: Attention, mask: Tensor) -> tuple[Any, tuple[int, ...]]:
        assert problem.mask is not None
        gpu, sequences, keys = self.gpu, self.sequences, problem.k.shape[2]
        heads, columns = self.heads if mask.stride(1) else 1, mask.shape[3]
        slots = _UNIT * (columns // _UNIT + 1)
        layout = slots, heads, keys, *mask.stride()[:2], mask.stride(3), columns, self.kind.additive

        def write(mask: Tensor, offsets: Tensor | None, seed: Tensor | None) -> Tensor:
            lists = _library.empty((sequences, heads, PLANES.value, slots), mask, torch.int32)
            gpu.launch(
                triton_masks.attention_list_keys, sequences * heads, lists, mask, offsets, seed, *layout
            )
            return lists

        lists = once_for_mask((sequences, layout), write, problem.mask, problem.k_offsets, problem.seed)
        return (lists, lists.stride(0), lists.stride(1) if heads > 1 else 0, slots), _NO_MASK_LAYOUT

    def _survey(self, problem: Attention, mask: Tensor) -> tuple[Any, tuple[int, ...]]:
        assert problem.mask is not None
        gpu, sequences, queries = self.gpu, self.sequences, mask.shape[2]
        batch, _, keys, _ = problem.k.shape
        heads, slots = self.heads if mask.stride(1) else 1, _UNIT * (batch * keys // _UNIT + 1)
        aligned = mask if _is_aligned(mask) else once_for_mask("aligned", _aligned_copy, problem.mask)
        strides = aligned.expand(*mask.shape[:3], -1).stride()[:3]
        layout = *(stride // _UNIT for stride in strides), queries, aligned.shape[3] // _UNIT
        lengths = sequences, heads, problem.q.shape[2], keys
        planes, programs = (2 * slots * (heads > 1), slots), heads * self._tiles(keys, triton_masks.SURVEYED)
        kind = self.kind._replace(width=0, channels=0, dropout=False, natural=False, precision="")

        def write(mask: Tensor, copy: Tensor | None, *offsets: Tensor | None) -> Tensor:
            viewers = _library.empty((heads, 2, slots), mask, torch.int32)
            argument = mask if copy is None else copy, viewers, *planes
            gpu.launch(
                triton_masks.attention_survey_mask, programs, *offsets, argument, *lengths, *layout, kind
            )
            return viewers

        others = None if aligned is mask else aligned, problem.q_offsets, problem.k_offsets
        viewers = once_for_mask((lengths, kind), write, problem.mask, *others)
        return (aligned, viewers, *planes), layout


def _is_aligned(mask: Tensor) -> bool:
    *strides, step = mask.stride()
    return step == 1 and not any(size % _UNIT for size in (*strides, mask.shape[3], mask.data_ptr()))


def _aligned_copy(mask: Tensor) -> Tensor:
    """With rows of whole units. Nothing is copied along a dimension in which the mask broadcasts."""
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if mask.shape[3] == 1:
        return mask.repeat(1, 1, 1, _UNIT)
    hidden = False if mask.dtype == torch.bool else -math.inf
    return F.pad(mask, (0, _UNIT - mask.shape[3] % _UNIT), value=hidden).contiguous()
