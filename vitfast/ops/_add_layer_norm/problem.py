"""One add + LayerNorm call, as every back end receives it."""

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


def sum_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
