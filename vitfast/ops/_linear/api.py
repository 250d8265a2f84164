"""A dense product with its bias, activation and residual."""

from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._linear import reference
from vitfast.ops._linear.packed import PackedWeight


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(x W^T + bias) + residual."""
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be one of {tuple(reference.ACTIVATIONS)}, not {activation!r}")
    if isinstance(weight, PackedWeight):
        dtype = weight.data.dtype
        product = F.linear(x.to(dtype), weight.data, None if bias is None else bias.to(dtype)).to(x.dtype)
    else:
        product = F.linear(x, weight, bias)
    return reference.finish(product, activation, residual)
