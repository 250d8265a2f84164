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
    q, k, v = problem[:3]
    k, v = (x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), dim=1) for x in (k, v))
    _library.write_gradients(grads, lambda *qkv: reference.attention(problem.on(*qkv)), (q, k, v), grad_out)


def bias_backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grad_bias: Tensor
) -> None:
    def attend(bias: Tensor) -> Tensor:
        return reference.attention(problem._replace(bias=bias))

    assert problem.bias is not None
    within = grad_bias.zero_()[..., : problem.bias.shape[3]]
    _library.write_gradients([within], attend, [problem.bias.to(grad_bias.dtype)], grad_out)
