"""Bias + dropout + residual + LayerNorm on the CPU: csrc/cpu/kernels/add_layer_norm.cpp."""

import torch
from torch import Tensor

from vitfast import _C
from vitfast.ops import _library
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, NormBackward

# Rows are summed in chunks that do not depend on the thread count, so neither do the gradients.
_MOST_CHUNKS, _FEWEST_ROWS = 64, 32


def forward(problem: AddLayerNorm, out: Tensor, total: Tensor | None, stats: Tensor | None) -> None:
    _C.add_layer_norm_forward(*problem[:8], problem.rms, out, total, stats, torch.get_num_threads())


def backward(problem: NormBackward, grad_x: Tensor, grad_residual: Tensor | None, columns: Tensor) -> None:
    rows, width = grad_x.shape
    chunks = min(_MOST_CHUNKS, -(-rows // _FEWEST_ROWS))
    partials = columns if chunks == 1 else _library.empty((chunks, 3, width), problem.stats)
    _C.add_layer_norm_backward(*problem, grad_x, grad_residual, partials, torch.get_num_threads())
    if chunks != 1:
        torch.sum(partials, dim=0, out=columns)
