"""The reference, in the place of a GPU kernel that has failed its check."""

import torch
from torch import Tensor

from vitfast.ops._add_layer_norm import reference
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, NormBackward


def forward(problem: AddLayerNorm, out: Tensor, total: Tensor | None, stats: Tensor | None) -> None:
    normalised, summed = reference.add_layer_norm(problem)
    out.copy_(normalised)
    if total is not None:
        total.copy_(summed)
    if stats is not None:
        stats.copy_(reference.row_statistics(summed, problem.eps, problem.rms))


def backward(problem: NormBackward, grad_x: Tensor, grad_residual: Tensor | None, columns: Tensor) -> None:
    for_x, for_residual, for_x_bias, for_weight, for_bias = reference.gradients(problem)
    grad_x.copy_(for_x)
    if grad_residual is not None:
        grad_residual.copy_(for_residual)
    columns.copy_(torch.stack([for_weight, for_bias, for_x_bias]))
