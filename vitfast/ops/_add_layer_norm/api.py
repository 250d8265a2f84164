"""Bias + dropout + residual + LayerNorm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitfast.ops._add_layer_norm import op, reference, torch_kernels
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, sum_dtype
from vitfast.ops._backends import choose, left_to_torch
from vitfast.ops._checks import FLOATS, check_flag, check_number, check_optional, check_tensor, needs_grad
from vitfast.ops._dropout import draw_seed
from vitfast.ops._library import Argument
from vitfast.ops._signatures import per_signature

MAX_GPU_WIDTH = 16384
IN_TORCH = {"reference": reference.add_layer_norm, "torch": torch_kernels.add_layer_norm}

Result = Tensor | tuple[Tensor, Tensor]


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
    rms: bool = False,
) -> Any:
    """layer_norm(dropout(x + x_bias) + residual) over the last dimension, in one pass.

    Args:
        x: (...,D), such as the output of a linear layer.
        residual: the shape of `x`. It may be wider in dtype, as under autocast; the sum then is too.
        weight: (D), the LayerNorm's gain.
        bias: (D), the LayerNorm's shift.
        eps: is added to the variance.
        x_bias: (D), the bias that the linear layer left out.
        dropout_p: the share of `x` to drop. The seed comes from torch's generator.
        prenorm: also return the sum, which is the next residual of a pre-norm layer.
        out_dtype: the dtype of the normalised result; the sum's by default.
        rms: RMSNorm, which subtracts no mean, in place of LayerNorm.

    Returns:
        The normalised sum, or with `prenorm` the pair (normalised sum, sum).
    """
    run = _checked(x, residual, weight, bias, x_bias, eps, dropout_p, prenorm, out_dtype, rms)
    return run(x, residual, weight, bias, x_bias)


@per_signature
def _checked(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    x_bias: Tensor | None,
    eps: float,
    dropout_p: float,
    prenorm: bool,
    out_dtype: torch.dtype | None,
    rms: bool,
) -> Callable[..., Result]:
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
    check_flag("rms", rms)
    if out_dtype is None:
        out_dtype = sum_dtype(x, residual)
    elif out_dtype not in (*FLOATS[:3], x.dtype):
        raise TypeError(f"out_dtype must be float32, bfloat16, float16 or the dtype of x, not {out_dtype}")

    others = residual, weight, bias, x_bias
    backend = backend_for(x, x.is_cuda and width > MAX_GPU_WIDTH, *others)
    kernel = _in_torch if backend in IN_TORCH else op.forward.route(x, *others)
    adds = x_bias is not None or residual is not None or dropout_p > 0
    store_sum = adds and (prenorm or needs_grad(x, *others))
    shape, device, settings = x.shape, x.device, (dropout_p, eps, out_dtype, rms)
    reshapes = len(shape) != 2

    def run(
        x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, x_bias: Tensor | None
    ) -> Result:
        if reshapes:
            x, residual = x.reshape(-1, width), None if residual is None else residual.reshape(-1, width)
        seed = None if backend == "torch" else draw_seed(dropout_p, device)
        out, total, _ = kernel(backend, store_sum, x, x_bias, residual, weight, bias, seed, *settings)
        if not prenorm:
            return out.view(shape) if reshapes else out
        total = total if adds else x
        return (out.view(shape), total.view(shape)) if reshapes else (out, total)

    return run


def backend_for(x: Tensor, is_wide: bool, *others: Tensor | None) -> str:
    if left_to_torch("add_layer_norm", x.device):
        return "torch"
    obstacle = f"the GPU kernel takes rows up to {MAX_GPU_WIDTH} wide" if is_wide and x.is_cuda else None
    return choose("add_layer_norm", x, obstacle, others)


def _in_torch(backend: str, store_sum: bool, *fields: Argument) -> tuple[Tensor, Tensor, None]:
    return *IN_TORCH[backend](AddLayerNorm(*fields)), None
