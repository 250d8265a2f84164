"""Bias + dropout + residual + LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from vitfast.ops._add_layer_norm import op, reference
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, sum_dtype
from vitfast.ops._backends import choose
from vitfast.ops._checks import FLOATS, check_flag, check_number, check_optional, check_tensor, needs_grad
from vitfast.ops._dropout import draw_seed

MAX_GPU_WIDTH = 16384


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    x_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    prenorm: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """layer_norm(dropout(x + x_bias) + residual) over the last dimension, in one pass.

    Args:
        x: (...,D), such as the output of a linear layer.
        residual: the shape of `x`. It may be wider in dtype, as under autocast; the sum then is too.
        weight, bias, eps: the LayerNorm's.
        x_bias: (D), the bias that the linear layer left out.
        dropout_p: the share of `x` to drop. The seed comes from torch's generator.
        prenorm: also return the sum, which is the next residual of a pre-norm layer.
        out_dtype: the dtype of the normalised result; the sum's by default.

    Returns:
        The normalised sum, or with `prenorm` the pair (normalised sum, sum).
    """
    check_tensor("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have a last dimension of at least 1, but has shape {tuple(x.shape)}")
    width = x.shape[-1]
    check_optional("residual", residual, x.shape, x)
    check_optional("weight", weight, (width,), x)
    check_optional("bias", bias, (width,), x)
    check_optional("x_bias", x_bias, (width,), x)
    eps, dropout_p = check_number("eps", eps, 0), check_number("dropout_p", dropout_p, 0, 1)
    check_flag("prenorm", prenorm)
    if out_dtype is None:
        out_dtype = sum_dtype(x, residual)
    elif out_dtype not in (*FLOATS[:3], x.dtype):
        raise TypeError(f"out_dtype must be float32, bfloat16, float16 or the dtype of x, not {out_dtype}")

    shape = x.shape
    if x.dim() != 2:
        x, residual = x.reshape(-1, width), None if residual is None else residual.reshape(-1, width)
    seed = draw_seed(dropout_p, x.device)
    out, total = _run(
        AddLayerNorm(x, x_bias, residual, weight, bias, seed, dropout_p, eps, out_dtype), prenorm
    )
    if len(shape) != 2:
        out, total = out.view(shape), total.view(shape) if prenorm else total
    return (out, total) if prenorm else out


def _run(problem: AddLayerNorm, prenorm: bool) -> tuple[Tensor, Tensor]:
    x = problem.x
    too_wide = x.is_cuda and x.shape[1] > MAX_GPU_WIDTH
    backend = choose(
        "add_layer_norm", x, f"the GPU kernel takes rows up to {MAX_GPU_WIDTH} wide" if too_wide else None
    )
    if backend == "reference":
        return reference.add_layer_norm(problem)
    adds = problem.x_bias is not None or problem.residual is not None or problem.seed is not None
    trains = needs_grad(x, problem.x_bias, problem.residual, problem.weight, problem.bias)
    out, total, _ = op.forward(backend, adds and (prenorm or trains), *problem)
    return out, total if adds else x
