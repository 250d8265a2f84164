"""Bias + dropout + residual + LayerNorm on the GPU: launches the kernels of triton_kernels.py."""

import torch
import triton.language as tl
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, NormBackward, sum_dtype
from vitfast.ops._add_layer_norm.triton_kernels import SUMMED, norm_backward, norm_forward, norm_sum_partials
from vitfast.ops._dropout import rates
from vitfast.ops._signatures import remembered
from vitfast.ops._triton import device
from vitfast.ops._triton.sizes import ceil_div, contiguous, next_power_of_2, strided
from vitfast.ops._triton.table import tiles_for

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_MOST_WARPS = 16  # beyond which a thread gets too few registers


def forward(problem: AddLayerNorm, out: Tensor, total: Tensor | None, stats: Tensor | None) -> None:
    x, x_bias, residual, weight, bias, seed, dropout_p, eps, _, rms = problem
    (count, width), gpu = x.shape, device.gpu_of(x.device)
    columns, rows, warps, _, _ = _tiling("norm_forward", width, gpu.architecture)
    arguments = (
        *(strided(x), contiguous(x_bias), strided(residual), contiguous(weight), contiguous(bias), seed),
        *(out, total, stats, count, *rates(dropout_p), eps),
        *(_DTYPES[sum_dtype(x, residual)], rms, width, columns, rows),
    )
    gpu.launch(norm_forward, ceil_div(count, rows), *arguments, warps=warps)


def backward(problem: NormBackward, grad_x: Tensor, grad_residual: Tensor | None, sums: Tensor) -> None:
    total, stats, weight, seed, dropout_p, grad_out, grad_total, rms = problem
    (count, width), gpu = total.shape, device.gpu_of(total.device)
    columns, rows, warps, stages, waves = _tiling("norm_backward", width, gpu.architecture)
    programs = min(ceil_div(count, rows), waves * gpu.multiprocessors)
    partials = _library.empty((programs, 3, width), stats)
    gpu.launch(
        norm_backward,
        programs,
        *(strided(total), stats, contiguous(weight), seed, strided(grad_out), strided(grad_total)),
        *(grad_x, grad_residual, partials, count, *rates(dropout_p)),
        *(rms, width, columns, rows, stages),
        warps=warps,
    )
    gpu.launch(norm_sum_partials, ceil_div(3 * width, SUMMED.value), partials, sums, programs, 3 * width)


@remembered
def _tiling(kernel: str, width: int, architecture: int) -> tuple[int, int, int, int, int]:
    """A tile's columns and rows, its warps and stages, and backward's programs for each multiprocessor.

    A row longer than the table's tile gets more warps, and one stage: more would not fit in shared memory.
    """
    tiles, columns = tiles_for(kernel, "any", architecture), next_power_of_2(width)
    rows = max(1, tiles.elements // max(columns, 128))
    warps = min(_MOST_WARPS, tiles.warps * max(1, columns // tiles.elements))
    return columns, rows, warps, tiles.stages if columns <= tiles.elements else 1, tiles.waves
