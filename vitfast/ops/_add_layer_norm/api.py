"""Bias + dropout + residual + LayerNorm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitfast.ops._add_layer_norm import op, reference
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, sum_dtype
from vitfast.ops._backends import choose
from vitfast.ops._checks import FLOATS, check_flag, check_number, check_optional, check_tensor, needs_grad
from vitfast.ops._dropout import draw_seed
from vitfast.ops._plans import planned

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
        weight: (D), the LayerNorm's gain.
        bias: (D), the LayerNorm's shift.
        eps: is added to the variance.
        x_bias: (D), the bias that the linear layer left out.
        dropout_p: the share of `x` to drop. The seed comes from torch's generator.
        prenorm: also return the sum, which is the next residual of a pre-norm layer.
        out_dtype: the dtype of the normalised result; the sum's by default.

    Returns:
        The normalised sum, or with `prenorm` the pair (normalised sum, sum).
    """
    plan = _plan(x, residual, weight, bias, x_bias, eps, dropout_p, prenorm, out_dtype)
    return plan(x, residual, weight, bias, x_bias)


@planned
def _plan(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    x_bias: Tensor | None,
    eps: float,
    dropout_p: float,
    prenorm: bool,
    out_dtype: Any,
) -> Callable[..., Any]:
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

    others = residual, weight, bias, x_bias
    too_wide = x.is_cuda and width > MAX_GPU_WIDTH
    obstacle = f"the GPU kernel takes rows up to {MAX_GPU_WIDTH} wide" if too_wide else None
    backend = choose("add_layer_norm", x, obstacle, others)
    kernel = _reference if backend == "reference" else op.forward.route(x, *others)
    adds = x_bias is not None or residual is not None or dropout_p > 0
    store_sum = adds and (prenorm or needs_grad(x, *others))
    shape, device = x.shape, x.device

    def on_rows(x: Tensor, residual: Any, weight: Any, bias: Any, x_bias: Any) -> Any:
        seed = draw_seed(dropout_p, device)
        out = kernel(backend, store_sum, x, x_bias, residual, weight, bias, seed, dropout_p, eps, out_dtype)
        return (out[0], out[1] if adds else x) if prenorm else out[0]

    def on_any_shape(x: Tensor, residual: Any, *parameters: Any) -> Any:
        out = on_rows(
            x.reshape(-1, width), None if residual is None else residual.reshape(-1, width), *parameters
        )
        return (out[0].view(shape), out[1].view(shape)) if prenorm else out.view(shape)

    return on_rows if len(shape) == 2 else on_any_shape


def _reference(backend: str, store_sum: bool, *problem: Any) -> tuple[Tensor, Tensor]:
    return reference.add_layer_norm(AddLayerNorm(*problem))
