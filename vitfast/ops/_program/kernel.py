"""A convolution's weight in the form that the engine reads."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._checks import check_tensor
from vitfast.ops._linear.layout import Operand
from vitfast.ops._linear.packed import PackedWeight
from vitfast.ops._linear.table import has_bf16_vectors

_MOST_LANES = 16


class PackedKernel:
    """A copy of a square convolution's weight, laid out once for a `Convolution` step.

    A dense one is a packed matrix, with a column for each tap and then channel. A grouped one is as
    csrc/cpu/kernels/grouped_convolution.h reads it. It is float32, or for a lower precision bf16, if the
    processor's vectors multiply that faster.

    Args:
        weight: (outputs, inputs / groups, size, size).
        groups: as in `torch.nn.Conv2d`.
        precision: as in `PackedWeight`, but None is float32.
    """

    def __init__(self, weight: Tensor, groups: int = 1, precision: str | None = None) -> None:
        check_tensor("weight", weight, ("outputs", "inputs", "height", "width"))
        self.outputs, inputs, self.size, width = weight.shape
        if self.size != width or not weight.numel():
            raise ValueError(f"weight must be square and not empty, but has shape {tuple(weight.shape)}")
        if groups < 1 or self.outputs % groups:
            raise ValueError(f"groups must divide the {self.outputs} outputs, not be {groups}")
        self.shape, self.inputs, self.groups = weight.shape, inputs * groups, groups
        taps = weight.detach().float().flatten(2).transpose(1, 2)
        self.matrix = PackedWeight(taps.flatten(1), precision) if groups == 1 else None
        if self.matrix is None:
            taps = _in_wider_groups(taps.unflatten(0, (groups, -1)))
            in_pairs = precision is not None and taps.shape[3] % 2 == 0 and has_bf16_vectors()
            words = taps.bfloat16().contiguous().view(torch.int32) if in_pairs else taps
            words = words.permute(0, 2, 3, 1)
            words = F.pad(words, (0, -words.shape[3] % _MOST_LANES)).clone(
                memory_format=torch.contiguous_format
            )
            self.operand = Operand(words.view(torch.bfloat16) if in_pairs else words)
        else:
            self.operand = self.matrix.operand
        self.nbytes = sum(tensor.nbytes for tensor in self.operand if isinstance(tensor, Tensor))


def _in_wider_groups(taps: Tensor) -> Tensor:
    """Of (groups, outputs, taps, inputs). Groups that leave half a vector empty are joined, with zeros."""
    while 2 * taps.shape[1] <= _MOST_LANES and len(taps) % 2 == 0:
        inputs = taps.shape[3]
        taps = torch.cat([F.pad(taps[::2], (0, inputs)), F.pad(taps[1::2], (inputs, 0))], 1)
    return taps
