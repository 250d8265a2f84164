"""The reference, in the place of a GPU kernel that has failed its proof."""

import math

from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._attention import reference
from vitfast.ops._attention.problem import Attention


def forward(problem: Attention, out: Tensor, stats: Tensor | None) -> None:
    out.copy_(reference.attention(problem))
    if stats is not None:
        stats.fill_(math.nan)  # no backward kernel is trusted once its forward kernel has failed


def backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grads: tuple[Tensor, Tensor, Tensor]
) -> None:
    def attend(*operands: Tensor) -> Tensor:
        return reference.attention(Attention._make((*operands, *problem[3:])))

    _library.write_gradients(grads, attend, problem[:3], grad_out)
