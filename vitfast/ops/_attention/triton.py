"""Attention on the GPU: launches the kernels of the triton_*.py files beside this one.

This runs at every call, so it works on plain integers, and makes no view of a tensor.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from triton import JITFunction

from vitfast.ops import _library
from vitfast.ops._attention import triton_masks
from vitfast.ops._attention.problem import UNIT, Attention, sizes_of
from vitfast.ops._attention.sharing import once_for_mask
from vitfast.ops._attention.triton_backward import attention_grad_kv, attention_grad_q
from vitfast.ops._attention.triton_bias import attention_grad_bias
from vitfast.ops._attention.triton_forward import attention_forward
from vitfast.ops._attention.triton_tiles import PLANES, Kind
from vitfast.ops._dropout import rates
from vitfast.ops._signatures import remembered
from vitfast.ops._triton import device
from vitfast.ops._triton.sizes import ceil_div, next_power_of_2
from vitfast.ops._triton.table import AttentionTiles, operands_of, tiles_for

_Argument = tuple[Tensor | int, ...]  # a tensor, or several, with strides
_NO_MASK_LAYOUT: tuple[int, ...] = (0,) * 5
_PLANES: int = PLANES.value


def forward(problem: Attention, out: Tensor, stats: Tensor) -> None:
    call = _Call(problem)
    tiles = call.tiles.forward
    call.launch(attention_forward, call.programs(call.queries, tiles), tiles, *call.qkv, _strided(out), stats)


def backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grads: tuple[Tensor, Tensor, Tensor]
) -> None:
    call, terms, upstream = _Call(problem), _library.empty(stats.shape, stats), _strided(grad_out)
    grad_q, grad_k, grad_v = map(_strided, grads)
    tiles, tensors = call.tiles.grad_q, (*call.qkv, _strided(out), upstream, grad_q, stats, terms)
    call.launch(attention_grad_q, call.programs(call.queries, tiles), tiles, *tensors)
    tiles, tensors = call.tiles.grad_kv, (*call.qkv, upstream, grad_k, grad_v, stats, terms)
    call.launch(attention_grad_kv, call.programs(call.keys, tiles), tiles, *tensors)


def bias_backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grad_bias: Tensor
) -> None:
    call, (_, heads, rows, columns) = _Call(problem, streams=False), grad_bias.shape
    tiles, tensors = call.tiles.grad_bias, (*call.qkv, _strided(out), _strided(grad_out), stats, grad_bias)
    programs = heads * ceil_div(rows, tiles.owned) * ceil_div(columns, tiles.streamed)
    call.launch(attention_grad_bias, programs, tiles, *tensors, rows, columns // UNIT)


class _Tiles(NamedTuple):
    forward: AttentionTiles
    grad_q: AttentionTiles
    grad_kv: AttentionTiles
    grad_bias: AttentionTiles


@remembered
def _compiled(architecture: int, operands: str, width: int, *flags: bool) -> tuple[Kind, _Tiles]:
    """`flags` are those of `Kind`, in order."""
    precision = "tf32x3" if operands == "ieee" else "tf32"
    kind = Kind._make((width, max(16, next_power_of_2(width)), *flags, precision))
    variant = "key mask" if kind.listed else "dropout" * kind.dropout
    variant = "full mask" if kind.masked or kind.biased else variant
    operands += " wide" * (width > 64)
    tiles = (tiles_for(f"attention_{name}", operands, architecture, variant) for name in _Tiles._fields)
    return kind, _Tiles(*tiles)


class _Call:
    """Prepares a problem's mask, and holds the arguments with which each kernel ends.

    A kernel that `streams` keys or queries is told which of them it may skip.
    """

    def __init__(self, problem: Attention, streams: bool = True) -> None:
        q, k, v, mask, q_offsets, k_offsets, seed, dropout_p, causal, scale, window, bias = problem
        (batch, heads, queries, width), (_, key_heads, keys, _) = sizes_of(q), sizes_of(k)
        self.gpu, self.qkv = device.gpu_of(q.device), (_strided(q), _strided(k), _strided(v))
        self.packed, self.batch, self.heads = q_offsets is not None, batch, heads
        self.sequences = batch if q_offsets is None else q_offsets.shape[0] - 1
        self.queries, self.keys, grouped = queries, keys, key_heads != heads

        listed = masked = by_row = additive = False
        if mask is not None:
            strides, additive = _broadcast_strides(mask), mask.dtype != torch.bool
            # Lists are as long as the mask's rows, so one that broadcasts over packed keys would be huge.
            listed = streams and (strides[2] == 0 or queries == 1) and not (self.packed and strides[3] == 0)
            masked, by_row = not listed, not listed and strides[3] == 0
        natural = additive or bias is not None or scale < 1e-30
        self.kind, self.tiles = _compiled(
            self.gpu.architecture,
            operands_of(q.dtype),
            width,
            *(self.packed, causal, window is not None, bias is not None, grouped, seed is not None),
            *(listed, masked, by_row, additive, natural),
        )

        mask_argument: _Argument | None = None
        mask_layout, hashes = _NO_MASK_LAYOUT, None
        if mask is not None and listed:
            mask_argument = self._list_keys(problem, mask, strides)
        elif mask is not None:
            aligned = mask if _is_aligned(mask) else once_for_mask("aligned", _aligned_copy, mask)
            (*steps, _), (_, _, rows, columns) = _broadcast_strides(aligned), aligned.shape
            mask_layout = *[step // UNIT for step in steps], rows if steps[2] else queries, columns // UNIT
            mask_argument = self._survey(problem, mask, aligned, mask_layout) if streams else (aligned,)
        if bias is not None and not (bias.is_contiguous() and _is_aligned(bias)):
            bias = once_for_mask("padded", _padded_copy, bias)
        if seed is not None and streams and not listed:
            hashes, programs = _library.empty((keys,), seed), ceil_div(keys, triton_masks.CHUNK)
            self.gpu.launch(triton_masks.attention_hash_keys, programs, hashes, seed, keys)
        self.arguments = (
            *(q_offsets, k_offsets, mask_argument, hashes, seed, self.sequences, heads, queries, keys),
            *mask_layout,
            *((None, None, None) if bias is None else (bias, bias.shape[2], bias.shape[3] // UNIT)),
            *(window, heads // key_heads if grouped else None),
            *(*rates(dropout_p), scale, self.kind),
        )

    def programs(self, tokens: int, tiles: AttentionTiles) -> int:
        """One for each head and tile of these tokens."""
        return self.heads * self._tile_count(tokens, tiles.owned)

    def launch(self, kernel: JITFunction, programs: int, tiles: AttentionTiles, *tensors: object) -> None:
        *_, warps, stages, registers = tiles
        arguments = *tensors, *self.arguments, tiles
        self.gpu.launch(kernel, programs, *arguments, warps=warps, stages=stages, registers=registers)

    def _tile_count(self, tokens: int, size: int) -> int:
        if self.packed and self.sequences:
            return tokens // size + self.sequences  # enough however the tokens are divided
        return ceil_div(tokens, size) * self.sequences

    def _list_keys(self, problem: Attention, mask: Tensor, strides: list[int]) -> _Argument:
        gpu, sequences, keys = self.gpu, self.sequences, self.keys
        heads, columns = self.heads if strides[1] else 1, mask.shape[3] if strides[3] else keys
        slots = UNIT * (columns // UNIT + 1)
        layout = slots, heads, keys, strides[0], strides[1], strides[3], columns, self.kind.additive

        def write(mask: Tensor, offsets: Tensor | None, seed: Tensor | None) -> Tensor:
            lists = _library.empty((sequences, heads, _PLANES, slots), mask, torch.int32)
            gpu.launch(
                triton_masks.attention_list_keys, sequences * heads, lists, mask, offsets, seed, *layout
            )
            return lists

        lists = once_for_mask((sequences, layout), write, mask, problem.k_offsets, problem.seed)
        return lists, heads * _PLANES * slots, _PLANES * slots * (heads > 1), slots

    def _survey(
        self, problem: Attention, mask: Tensor, aligned: Tensor, layout: tuple[int, ...]
    ) -> _Argument:
        heads, slots = self.heads if layout[1] else 1, UNIT * (self.batch * self.keys // UNIT + 1)
        lengths, planes = (self.sequences, heads, self.queries, self.keys), (2 * slots * (heads > 1), slots)

        def write(mask: Tensor, aligned: Tensor | None, *offsets: Tensor | None) -> Tensor:
            viewers = _library.empty((heads, 2, slots), mask, torch.int32)
            argument = mask if aligned is None else aligned, viewers, *planes
            programs = heads * self._tile_count(self.keys, triton_masks.SURVEYED)
            arguments = *offsets, argument, *lengths, *layout, problem.window, _for_survey(self.kind)
            self.gpu.launch(triton_masks.attention_survey_mask, programs, *arguments)
            return viewers

        others = None if aligned is mask else aligned, problem.q_offsets, problem.k_offsets
        return (
            aligned,
            once_for_mask((lengths, problem.causal, problem.window), write, mask, *others),
            *planes,
        )


@remembered
def _for_survey(kind: Kind) -> Kind:
    """Without what the survey does not read, so that it is compiled less often."""
    return kind._replace(
        width=0, channels=0, biased=False, grouped=False, dropout=False, natural=False, precision=""
    )


def _strided(heads: Tensor) -> _Argument:
    """With its strides by batch, head, token and channel. Packed tokens are one batch entry."""
    strides = heads.stride()
    return (heads, *strides) if len(strides) == 4 else (heads, 0, strides[1], strides[0], strides[2])


def _broadcast_strides(mask: Tensor) -> list[int]:
    return [stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)]


def _is_aligned(mask: Tensor) -> bool:
    *strides, step = _broadcast_strides(mask)
    return step == 1 and math.gcd(*strides, mask.shape[3], mask.data_ptr()) % UNIT == 0


def _aligned_copy(mask: Tensor) -> Tensor:
    """Nothing is copied along a dimension in which the mask broadcasts."""
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    return mask.repeat(1, 1, 1, UNIT) if mask.shape[3] == 1 else _padded_copy(mask)


def _padded_copy(mask: Tensor) -> Tensor:
    hidden = False if mask.dtype == torch.bool else -math.inf
    return F.pad(mask.detach(), (0, UNIT - mask.shape[3] % UNIT), value=hidden).contiguous()
