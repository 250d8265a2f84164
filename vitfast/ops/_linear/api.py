"""A dense product with its bias, activation and residual."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._backends import choose
from vitfast.ops._checks import autocast_dtype, check_operand, check_optional, check_tensor, needs_grad
from vitfast.ops._forcing import requested
from vitfast.ops._linear import op, reference
from vitfast.ops._linear.layout import Operand
from vitfast.ops._linear.packed import PackedWeight
from vitfast.ops._linear.table import torch_is_faster
from vitfast.ops._signatures import per_signature
from vitfast.ops._torch_state import transform

Plan = Callable[..., Tensor]  # of x, an Operand's fields, the bias and the residual


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(x W^T + bias) + residual. On a CPU that is one kernel, and on a GPU the product is torch's.

    Args:
        x: (..., in_features).
        weight: (out_features, in_features), as a tensor or a `PackedWeight`.
        bias: (out_features).
        activation: "gelu", "gelu_tanh", "quick_gelu", "silu" or "relu".
        residual: (..., out_features).

    Returns:
        (..., out_features), in the dtype of `x` or autocast's, or in the residual's if that is wider.
    """
    if isinstance(weight, PackedWeight):
        values, scales, offsets = weight.operand
        plan = _plan(x, values, bias, residual, activation, *weight.shape)
        return plan(x, values, scales, offsets, bias, residual)
    return _plan(x, weight, bias, residual, activation, None, None)(x, weight, None, None, bias, residual)


def model_linear(x: Tensor, weight: Any, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`linear`, as models call it. On a GPU it is torch's own call, for which a plan would only cost time."""
    if x.is_cuda and (x.dtype == weight.dtype or torch.is_autocast_enabled("cuda")):
        product = F.linear(x, weight, bias)
        return product if activation is None else reference.ACTIVATIONS[activation](product)
    return linear(x, weight, bias, activation=activation)


@per_signature
def _plan(
    x: Tensor, weight: Tensor, bias: Any, residual: Any, activation: Any, features: Any, depth: Any
) -> Plan:
    """`features` and `depth` are the shape of a PackedWeight, whose values `weight` then is."""
    check_tensor("x", x)
    if features is not None:
        if weight.device != x.device:
            raise ValueError(f"weight is on device {weight.device}, but x is on {x.device}")
    else:
        check_operand("weight", weight, ("out_features", "in_features"), x)
        features, depth = weight.shape
    if x.dim() == 0 or x.shape[-1] != depth:
        raise ValueError(f"x must have shape (..., {depth}), like the weight's rows, not {tuple(x.shape)}")
    shape = (*x.shape[:-1], features)
    check_optional("bias", bias, (features,), x)
    check_optional("residual", residual, shape, x)
    if not (activation is None or (isinstance(activation, str) and activation in reference.ACTIVATIONS)):
        raise ValueError(f"activation must be one of {tuple(reference.ACTIVATIONS)}, not {activation!r}")

    dtype = autocast_dtype(x)
    out_dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    trains = needs_grad(x, weight, bias, residual)
    if not _takes_kernel(x, weight, bias, residual, trains):
        if weight.dim() == 4:
            return _by_reference(features, activation, out_dtype)
        return _by_torch(x, weight, bias, activation)

    kernel = op.forward.route(x, weight, bias, residual)
    settings = activation, dtype, features, out_dtype, trains and activation is not None

    def on_rows(*tensors: Any) -> Tensor:
        return kernel(*tensors, *settings)[0]

    def on_any_shape(
        x: Tensor, weight: Tensor, scales: Any, offsets: Any, bias: Any, residual: Any
    ) -> Tensor:
        residual = None if residual is None else residual.reshape(-1, features)
        return on_rows(x.reshape(-1, depth), weight, scales, offsets, bias, residual).view(shape)

    return on_rows if len(shape) == 2 else on_any_shape


def _takes_kernel(x: Tensor, weight: Tensor, bias: Any, residual: Any, trains: bool) -> bool:
    forced = requested()
    if not x.is_cpu or x.numel() == 0 or weight.numel() == 0:
        return False
    if weight.dim() == 2:  # torch's own product is then no fallback, but what the caller would have used
        if forced == "triton" or transform() or torch.float64 in (x.dtype, weight.dtype):
            return False
        if not forced and torch_is_faster(
            x.numel() // x.shape[-1], weight.numel(), _narrower(autocast_dtype(x), weight.dtype), trains
        ):
            return False
    return forced == "triton" or choose("linear", x, None, (weight, bias, residual)) == "native"


def _narrower(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return min(first, second, key=lambda dtype: dtype.itemsize)


def _by_torch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Plan:
    finish, dtype = reference.finish, autocast_dtype(x)
    if autocast_dtype(weight) == dtype == autocast_dtype(x if bias is None else bias):
        return lambda x, weight, _, __, bias, residual: finish(
            F.linear(x, weight, bias), activation, residual
        )

    def with_casts(x: Tensor, weight: Tensor, _: None, __: None, bias: Any, residual: Any) -> Tensor:
        product = F.linear(x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype))
        return finish(product.to(dtype), activation, residual)

    return with_casts


def _by_reference(features: int, activation: str | None, out_dtype: torch.dtype) -> Plan:
    def run(x: Tensor, values: Tensor, scales: Any, offsets: Any, bias: Any, residual: Any) -> Tensor:
        product = reference.packed_product(x, Operand(values, scales, offsets), features, bias)
        return reference.finish(product, activation, residual).to(out_dtype)

    return run
