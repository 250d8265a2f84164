"""One add + LayerNorm call, and its backward pass, as every back end receives them."""

from typing import NamedTuple

import torch
from torch import Tensor


class AddLayerNorm(NamedTuple):
    x: Tensor  # (rows,D), any strides
    x_bias: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    dropout_p: float
    eps: float
    out_dtype: torch.dtype
    rms: bool = False


class NormBackward(NamedTuple):
    total: Tensor  # (rows,D), any strides: what was normalised
    stats: Tensor  # (rows,2): each row's mean, which is 0 for RMSNorm, and 1 / deviation
    weight: Tensor | None
    seed: Tensor | None
    dropout_p: float
    grad_out: Tensor
    grad_total: Tensor | None
    rms: bool = False


def sum_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    if residual is None or residual.dtype is x.dtype:
        return x.dtype
    return torch.promote_types(x.dtype, residual.dtype)
