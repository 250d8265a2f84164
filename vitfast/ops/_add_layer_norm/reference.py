"""Bias + dropout + residual + LayerNorm in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._add_layer_norm.problem import AddLayerNorm, sum_dtype
from vitfast.ops._dropout import drop


def add_layer_norm(problem: AddLayerNorm) -> tuple[Tensor, Tensor]:
    """The normalised sum, and the sum."""
    x, x_bias, residual, weight, bias, seed, dropout_p, eps, out_dtype = problem
    total = x if x_bias is None else x + x_bias
    if seed is not None:
        total = drop(total, seed, dropout_p, torch.arange(x.shape[0], device=x.device))
    total = (total if residual is None else total + residual).to(sum_dtype(x, residual))

    wide = torch.promote_types(total.dtype, torch.float32)
    weight, bias = (None if parameter is None else parameter.to(wide) for parameter in (weight, bias))
    return F.layer_norm(total.to(wide), x.shape[1:], weight, bias, eps).to(out_dtype), total
