"""Bias + dropout + residual + LayerNorm on the CPU: csrc/cpu/add_layer_norm.cpp."""

import torch
from torch import Tensor

from vitfast import _C
from vitfast.ops import _library
from vitfast.ops._add_layer_norm.problem import AddLayerNorm
from vitfast.ops._native import native_dropout

# Rows are summed in chunks that do not depend on the thread count, so neither do the gradients.
_MOST_CHUNKS, _FEWEST_ROWS = 64, 32


def forward(problem: AddLayerNorm, out: Tensor, total: Tensor | None, stats: Tensor) -> None:
    x, x_bias, residual, weight, bias, seed, dropout_p, eps, _ = problem
    norm = _C.AddLayerNorm(total, weight, stats, native_dropout(seed, dropout_p))
    _C.add_layer_norm_forward(norm, x, x_bias, residual, bias, out, eps, torch.get_num_threads())


def backward(
    total: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    grad_out: Tensor,
    grad_total: Tensor | None,
    grad_x: Tensor,
    grad_residual: Tensor | None,
    grad_columns: Tensor,
) -> None:
    rows, width = total.shape
    partials = _library.empty((min(_MOST_CHUNKS, -(-rows // _FEWEST_ROWS)), 3, width), stats)
    norm = _C.AddLayerNorm(total, weight, stats, native_dropout(seed, dropout_p))
    _C.add_layer_norm_backward(
        norm, grad_out, grad_total, grad_x, grad_residual, partials, torch.get_num_threads()
    )
    torch.sum(partials, dim=0, out=grad_columns)
