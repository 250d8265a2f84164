"""A dense product with its bias, activation and residual."""

from collections.abc import Callable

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

Fields = tuple[Tensor, Tensor | None, Tensor | None, bool]  # of an Operand
CheckedCall = Callable[[Tensor, Fields, Tensor | None, Tensor | None], Tensor]  # of x, weight, bias, residual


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
        call = _checked_call(x, weight.operand.values, bias, residual, activation, tuple(weight.shape))
        return call(x, weight.operand, bias, residual)
    call = _checked_call(x, weight, bias, residual, activation, None)
    return call(x, (weight, None, None, False), bias, residual)


def model_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`linear`, as models call it. On a GPU it is torch's own call, with none of our checks."""
    if x.is_cuda and (x.dtype == weight.dtype or torch.is_autocast_enabled("cuda")):
        product = F.linear(x, weight, bias)
        return product if activation is None else reference.ACTIVATIONS[activation](product)
    return linear(x, weight, bias, activation=activation)


@per_signature
def _checked_call(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    packed: tuple[int, ...] | None,
) -> CheckedCall:
    """`packed` is the shape of a PackedWeight, whose values `weight` then is."""
    check_tensor("x", x)
    if packed is not None:
        if weight.device != x.device:
            raise ValueError(f"weight is on device {weight.device}, but x is on {x.device}")
    else:
        check_operand("weight", weight, ("out_features", "in_features"), x)
    features, depth = packed or weight.shape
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

    def on_rows(x: Tensor, weight: Fields, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        return kernel(x, *weight, bias, residual, *settings)[0]

    def on_any_shape(x: Tensor, weight: Fields, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        residual = None if residual is None else residual.reshape(-1, features)
        return on_rows(x.reshape(-1, depth), weight, bias, residual).view(shape)

    return on_rows if len(shape) == 2 else on_any_shape


def _takes_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, trains: bool
) -> bool:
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


def _by_torch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> CheckedCall:
    finish, dtype = reference.finish, autocast_dtype(x)
    if autocast_dtype(weight) == dtype == autocast_dtype(x if bias is None else bias):
        return lambda x, weight, bias, residual: finish(F.linear(x, weight[0], bias), activation, residual)

    def with_casts(x: Tensor, fields: Fields, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        weight = fields[0]
        product = F.linear(x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype))
        return finish(product.to(dtype), activation, residual)

    return with_casts


def _by_reference(features: int, activation: str | None, out_dtype: torch.dtype) -> CheckedCall:
    def run(x: Tensor, weight: Fields, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        product = reference.packed_product(x, Operand(*weight), features, bias)
        return reference.finish(product, activation, residual).to(out_dtype)

    return run
