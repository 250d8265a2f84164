"""The dense product in plain PyTorch. It is also the route to cuBLAS."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._linear import int8
from vitfast.ops._linear.layout import Operand, unpack

# In the order of `Activation` in csrc/cpu/product/linear.h.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
}
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def through_activation(activation: str | None, grad: Tensor, before: Tensor) -> Tensor:
    """The gradient of an activation's input, `before`."""
    aten = torch.ops.aten
    if activation == "quick_gelu":
        return aten.silu_backward.default(grad, 1.702 * before)
    if activation == "silu":
        return aten.silu_backward.default(grad, before)
    if activation == "relu":
        return aten.threshold_backward.default(grad, before, 0)
    return aten.gelu_backward.default(grad, before, approximate="none" if activation == "gelu" else "tanh")


def finish(product: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    out = product if activation is None else ACTIVATIONS[activation](product)
    return out if residual is None else out + residual


def packed_product(x: Tensor, weight: Operand, features: int, bias: Tensor | None) -> Tensor:
    """x W^T + bias, in float32 or wider. To a gradient, the rounding of `x` is the identity."""
    wide = torch.promote_types(x.dtype, torch.float32)
    x = x.to(wide)
    with torch.autocast("cpu", enabled=False):
        if weight.scales is None:
            rounded = (
                x.detach().to(weight.values.dtype) if weight.values.dtype == torch.bfloat16 else x.detach()
            )
            out = F.linear(x + (rounded - x.detach()), as_matrix(weight, features, x.shape[-1]).to(wide))
        else:
            whole, remainders, scales = int8.quantize(x.detach())
            matrix = unpack(weight.values, features).double()  # in which sums are exact
            sums = (
                F.linear(whole.double(), matrix)
                + (F.linear(remainders.double(), matrix) / int8.FINER + 0.5).floor()
            )
            out = sums.to(wide) * scales * weight.scales[:features]
            if x.requires_grad:
                out = out + F.linear(x - x.detach(), as_matrix(weight, features, x.shape[-1]).to(wide))
    return out if bias is None else out + bias


def as_matrix(weight: Operand, features: int, depth: int) -> Tensor:
    """The (features, depth) matrix that an operand stands for."""
    if weight.values.dim() == 2:
        return weight.values
    rows = unpack(weight.values, features)
    return (rows if weight.scales is None else int8.rotate(rows * weight.scales[:features, None]))[:, :depth]
