"""A weight in the form that the product reads."""

import torch
from torch import Tensor

from vitfast.ops._checks import check_tensor
from vitfast.ops._linear import int8, layout
from vitfast.ops._linear.arena import Arena
from vitfast.ops._linear.table import wants_paired_weights

PRECISIONS = (None, "bfloat16", "int8")


class PackedWeight:
    """A copy of a linear layer's weight, laid out once for `ops.linear`. It gets no gradient.

    Args:
        weight: (out_features, in_features).
        precision: None keeps the weight's dtype. "bfloat16" rounds both operands of each product, and sums in
            float32. "int8", on the CPU only, has a scale for each output feature and each row of the input.
    """

    def __init__(self, weight: Tensor, precision: str | None = None, *, _arena: Arena | None = None) -> None:
        check_tensor("weight", weight, ("out_features", "in_features"))
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
        if precision == "int8" and not weight.is_cpu:
            raise ValueError(f"int8 has a kernel for the CPU only, but the weight is on {weight.device}")
        if precision == "int8" and weight.shape[1] > int8.MOST_CHANNELS:
            raise ValueError(f"an int8 weight may have {int8.MOST_CHANNELS} columns, not {weight.shape[1]}")
        self.shape, self.precision, self.device = weight.shape, precision, weight.device
        dtype = getattr(torch, precision) if precision else weight.dtype
        # Whether it lies in groups, as the native encoder needs. Otherwise it is a plain copy.
        self.is_native = (
            weight.is_cpu and weight.numel() > 0 and dtype in (torch.float32, torch.bfloat16, torch.int8)
        )
        with torch.inference_mode(False):  # so that a later call may save it for a backward pass
            if self.is_native:
                self.operand = layout.pack(
                    weight.detach(), dtype, precision == "int8" and wants_paired_weights(), _arena
                )
            else:
                self.operand = layout.Operand(
                    weight.detach().to(dtype if weight.numel() else weight.dtype, copy=True)
                )
        self.nbytes = sum(tensor.nbytes for tensor in self.operand if isinstance(tensor, Tensor))

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        if self.is_native and self.operand.values.shape[2] != layout.GROUP:
            self.operand = layout.regrouped(self.operand, self.shape[0])

    def __repr__(self) -> str:
        return f"PackedWeight({tuple(self.shape)}, precision={self.precision!r}, device={str(self.device)!r})"
