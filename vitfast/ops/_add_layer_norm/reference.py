"""Bias + dropout + residual + LayerNorm or RMSNorm in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._add_layer_norm.problem import AddLayerNorm, NormBackward, sum_dtype
from vitfast.ops._dropout import drop


def add_layer_norm(problem: AddLayerNorm) -> tuple[Tensor, Tensor]:
    """The normalised sum, and the sum."""
    x, x_bias, residual, weight, bias, seed, dropout_p, eps, out_dtype, rms = problem
    total = _dropped(x if x_bias is None else x + x_bias, seed, dropout_p)
    total = (total if residual is None else total + residual).to(sum_dtype(x, residual))

    wide = _widened(total)
    weight, bias = (None if parameter is None else parameter.to(wide.dtype) for parameter in (weight, bias))
    if not rms:
        return F.layer_norm(wide, x.shape[1:], weight, bias, eps).to(out_dtype), total
    out = wide * row_statistics(wide, eps, rms)[:, 1:]
    out = out if weight is None else out * weight
    return (out if bias is None else out + bias).to(out_dtype), total


def row_statistics(total: Tensor, eps: float, rms: bool) -> Tensor:
    wide = _widened(total)
    mean = wide.new_zeros(wide.shape[0]) if rms else wide.mean(1)
    return torch.stack([mean, ((wide - mean[:, None]).square().mean(1) + eps).rsqrt()], dim=1)


def gradients(problem: NormBackward) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Those of x, residual, x_bias, weight and bias, in the dtype of the statistics."""
    total, stats, weight, seed, dropout_p, grad_out, grad_total, rms = problem
    normalised, upstream = (total - stats[:, :1]) * stats[:, 1:], grad_out.to(stats.dtype)
    grad = upstream if weight is None else upstream * weight
    along = normalised * (grad * normalised).mean(1, keepdim=True)
    grad = (grad - (along if rms else along + grad.mean(1, keepdim=True))) * stats[:, 1:]
    grad = grad if grad_total is None else grad + grad_total
    grad_x = _dropped(grad, seed, dropout_p)
    return grad_x, grad, grad_x.sum(0), (upstream * normalised).sum(0), upstream.sum(0)


def _dropped(rows: Tensor, seed: Tensor | None, p: float) -> Tensor:
    return rows if seed is None else drop(rows, seed, p, torch.arange(rows.shape[0], device=rows.device))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
