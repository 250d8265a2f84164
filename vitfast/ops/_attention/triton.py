"""Attention on the GPU: launches the kernels of the triton_*.py files beside this one."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F
from triton import JITFunction

from vitfast.ops import _library
from vitfast.ops._attention import triton_masks
from vitfast.ops._attention.problem import UNIT, Attention
from vitfast.ops._attention.sharing import once_for_mask
from vitfast.ops._attention.triton_backward import attention_grad_kv, attention_grad_q
from vitfast.ops._attention.triton_bias import attention_grad_bias
from vitfast.ops._attention.triton_forward import attention_forward
from vitfast.ops._attention.triton_tiles import PLANES, Kind
from vitfast.ops._dropout import keep_scale, threshold
from vitfast.ops._triton import device
from vitfast.ops._triton.sizes import ceil_div, next_power_of_2, strided
from vitfast.ops._triton.table import AttentionTiles, operands_of, precision_of, tiles_for

_MaskArgument = tuple[Tensor | int, ...]  # see `Call`
_NO_MASK_LAYOUT: tuple[int, ...] = (0,) * 5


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


def bias_backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grad_bias: Tensor
) -> None:
    launcher, (_, heads, rows, columns) = _Launcher(problem, streams=False), grad_bias.shape
    tiles = launcher.tiles_of(attention_grad_bias)
    programs = heads * ceil_div(rows, tiles.owned) * ceil_div(columns, tiles.streamed)
    tensors = map(strided, (*problem[:3], out, grad_out))
    launcher.run(attention_grad_bias, programs, tiles, *tensors, stats, grad_bias, rows, columns // UNIT)


class _Launcher:
    """Prepares a problem's mask, and holds the arguments with which each kernel ends.

    A kernel that `streams` keys or queries is told which of them it may skip.
    """

    def __init__(self, problem: Attention, streams: bool = True) -> None:
        q, k, _, _, q_offsets, k_offsets, seed, dropout_p, causal, scale, window, bias = problem
        _, self.heads, queries, width = q.shape
        self.gpu, self.sequences = device.gpu_of(q.device), problem.sequences
        self.operands = operands_of(q.dtype) + " wide" * (width > 64)

        mask, keys, packed = problem.broadcast_mask(), k.shape[2], q_offsets is not None
        by_row = mask is not None and mask.stride(3) == 0
        # Lists are as long as the mask's rows, so one that broadcasts over packed keys would be huge.
        listed = mask is not None and (mask.stride(2) == 0 or queries == 1) and not (packed and by_row)
        listed, group = listed and streams, None if k.shape[1] == self.heads else self.heads // k.shape[1]
        additive = mask is not None and mask.dtype != torch.bool
        self.kind = Kind(
            width=width,
            channels=max(16, next_power_of_2(width)),
            packed=packed,
            causal=causal,
            windowed=window is not None,
            biased=bias is not None,
            grouped=group is not None,
            dropout=seed is not None,
            listed=listed,
            masked=mask is not None and not listed,
            by_row=by_row and not listed,
            additive=additive,
            natural=additive or bias is not None or scale < 1e-30,
            precision=precision_of(q.dtype),
        )

        mask_argument: _MaskArgument | None = None
        mask_layout, hashes = _NO_MASK_LAYOUT, None
        if mask is not None and listed:
            mask_argument = self._list_keys(problem, mask)
        elif mask is not None:
            aligned, mask_layout = _in_units(problem, mask)
            mask_argument = self._survey(problem, mask, aligned, mask_layout) if streams else (aligned,)
        if bias is not None and not (bias.is_contiguous() and _is_aligned(bias)):
            bias = once_for_mask("padded", _padded_copy, bias)
        bias_shape = (None, None) if bias is None else (bias.shape[2], bias.shape[3] // UNIT)
        if seed is not None and streams and not listed:
            hashes = _library.empty((keys,), seed)
            programs = ceil_div(keys, triton_masks.CHUNK)
            self.gpu.launch(triton_masks.attention_hash_keys, programs, hashes, seed, keys)
        self.arguments = (
            *(q_offsets, k_offsets, mask_argument, hashes, seed),
            *(self.sequences, self.heads, queries, keys, *mask_layout),
            *(bias, *bias_shape, window, group),
            *(threshold(dropout_p), keep_scale(dropout_p), scale, self.kind),
        )

    def launch(self, kernel: JITFunction, owned: Tensor, *tensors: object) -> None:
        """A program for each head and tile of the tokens of `owned`."""
        tiles = self.tiles_of(kernel)
        self.run(kernel, self._tiles(owned.shape[2], tiles.owned) * self.heads, tiles, *tensors)

    def run(self, kernel: JITFunction, programs: int, tiles: AttentionTiles, *tensors: object) -> None:
        self.gpu.launch(
            kernel,
            programs,
            *(*tensors, *self.arguments, tiles),
            warps=tiles.warps,
            stages=tiles.stages,
            registers=tiles.registers,
        )

    def tiles_of(self, kernel: JITFunction) -> AttentionTiles:
        kind = self.kind
        variant = "key mask" if kind.listed else "dropout" * kind.dropout
        variant = "full mask" if kind.masked or kind.biased else variant
        return tiles_for(kernel.__name__, self.operands, self.gpu.architecture, variant)

    def _tiles(self, tokens: int, size: int) -> int:
        if self.kind.packed and self.sequences:
            return tokens // size + self.sequences  # enough however the tokens are divided
        return ceil_div(tokens, size) * self.sequences

    def _list_keys(self, problem: Attention, mask: Tensor) -> _MaskArgument:
        assert problem.mask is not None
        gpu, sequences, keys = self.gpu, self.sequences, problem.k.shape[2]
        heads, columns = self.heads if mask.stride(1) else 1, mask.shape[3]
        slots = UNIT * (columns // UNIT + 1)
        layout = slots, heads, keys, *mask.stride()[:2], mask.stride(3), columns, self.kind.additive

        def write(mask: Tensor, offsets: Tensor | None, seed: Tensor | None) -> Tensor:
            lists = _library.empty((sequences, heads, PLANES.value, slots), mask, torch.int32)
            gpu.launch(
                triton_masks.attention_list_keys, sequences * heads, lists, mask, offsets, seed, *layout
            )
            return lists

        lists = once_for_mask((sequences, layout), write, problem.mask, problem.k_offsets, problem.seed)
        return lists, lists.stride(0), lists.stride(1) if heads > 1 else 0, slots

    def _survey(
        self, problem: Attention, mask: Tensor, aligned: Tensor, layout: tuple[int, ...]
    ) -> _MaskArgument:
        assert problem.mask is not None
        gpu, window = self.gpu, problem.window
        batch, _, keys, _ = problem.k.shape
        heads, slots = self.heads if mask.stride(1) else 1, UNIT * (batch * keys // UNIT + 1)
        lengths = self.sequences, heads, problem.q.shape[2], keys
        planes, programs = (2 * slots * (heads > 1), slots), heads * self._tiles(keys, triton_masks.SURVEYED)
        kind = self.kind._replace(width=0, channels=0, precision="")
        kind = kind._replace(biased=False, grouped=False, dropout=False, natural=False)

        def write(mask: Tensor, copy: Tensor | None, *offsets: Tensor | None) -> Tensor:
            viewers = _library.empty((heads, 2, slots), mask, torch.int32)
            argument = mask if copy is None else copy, viewers, *planes
            survey = triton_masks.attention_survey_mask
            gpu.launch(survey, programs, *offsets, argument, *lengths, *layout, window, kind)
            return viewers

        others = None if aligned is mask else aligned, problem.q_offsets, problem.k_offsets
        return aligned, once_for_mask((lengths, window, kind), write, problem.mask, *others), *planes


def _in_units(problem: Attention, mask: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """A full mask with rows of whole units, and its layout."""
    assert problem.mask is not None
    aligned = mask if _is_aligned(mask) else once_for_mask("aligned", _aligned_copy, problem.mask)
    strides = aligned.expand(*mask.shape[:3], -1).stride()[:3]
    return aligned, (*(stride // UNIT for stride in strides), mask.shape[2], aligned.shape[3] // UNIT)


def _is_aligned(mask: Tensor) -> bool:
    *strides, step = mask.stride()
    return step == 1 and not any(size % UNIT for size in (*strides, mask.shape[3], mask.data_ptr()))


def _aligned_copy(mask: Tensor) -> Tensor:
    """Nothing is copied along a dimension in which the mask broadcasts."""
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    return mask.repeat(1, 1, 1, UNIT) if mask.shape[3] == 1 else _padded_copy(mask)


def _padded_copy(mask: Tensor) -> Tensor:
    hidden = False if mask.dtype == torch.bool else -math.inf
    return F.pad(mask.detach(), (0, UNIT - mask.shape[3] % UNIT), value=hidden).contiguous()
