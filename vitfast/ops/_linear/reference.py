"""The dense product in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
}


def finish(product: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    out = ACTIVATIONS[activation](product)
    return out if residual is None else out + residual
