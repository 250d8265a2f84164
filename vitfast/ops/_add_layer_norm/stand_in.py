"""Plain PyTorch, in the place of a GPU kernel that has failed its proof."""

import torch
from torch import Tensor

from vitfast.ops._add_layer_norm import reference
from vitfast.ops._add_layer_norm.problem import AddLayerNorm
from vitfast.ops._dropout import drop


def forward(problem: AddLayerNorm, out: Tensor, total: Tensor | None, stats: Tensor | None) -> None:
    normalised, summed = reference.add_layer_norm(problem)
    out.copy_(normalised)
    if total is not None:
        total.copy_(summed)
    if stats is not None:
        stats.copy_(row_statistics(summed, problem.eps))


def row_statistics(total: Tensor, eps: float) -> Tensor:
    variance, mean = torch.var_mean(total.float(), dim=1, correction=0)
    return torch.stack([mean, (variance + eps).rsqrt()], dim=1)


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
    total, upstream, statistics = total.to(stats.dtype), grad_out.to(stats.dtype), stats.t().contiguous()
    weight = total.new_ones(total.shape[1]) if weight is None else weight.to(stats.dtype)
    grad, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward(
        upstream, total, weight.shape, *statistics[..., None], weight, weight, [True] * 3
    )
    grad = grad if grad_total is None else grad + grad_total
    if grad_residual is not None:
        grad_residual.copy_(grad)
    if seed is not None:
        grad = drop(grad, seed, dropout_p, torch.arange(len(grad), device=grad.device))
    grad_x.copy_(grad)
    grad_columns.copy_(torch.stack([grad_weight, grad_bias, grad.sum(0)]))
