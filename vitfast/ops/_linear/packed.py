"""A weight in the form that the product reads."""

import torch
from torch import Tensor

from vitfast.ops._checks import check_tensor

PRECISIONS = (None, "bfloat16", "int8")


class PackedWeight:
    """A copy of a linear layer's weight, laid out once for `ops.linear`."""

    def __init__(self, weight: Tensor, precision: str | None = None) -> None:
        check_tensor("weight", weight, ("out_features", "in_features"))
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
        if precision == "int8" and not weight.is_cpu:
            raise ValueError(f"int8 has a kernel for the CPU only, but the weight is on {weight.device}")
        self.shape, self.precision, self.device = weight.shape, precision, weight.device
        self.data = weight.detach().to(torch.bfloat16 if precision == "bfloat16" else weight.dtype, copy=True)
        self.nbytes = self.data.nbytes
