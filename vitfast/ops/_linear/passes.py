"""The dense product's forward and backward passes, for a caller that has an autograd node of its own.

Nothing here is checked, planned or recorded. Where the kernel does not serve, the products are torch's.
"""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._linear import native
from vitfast.ops._linear.reference import ACTIVATIONS, through_activation

Tensors = Sequence[Tensor | None]

_requires_grad = attrgetter("requires_grad")


def linear_forward(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Tensors,
    activation: str | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    saves: bool,
) -> tuple[Sequence[Tensor], tuple[Tensor | None, ...]]:
    """activation(x W^T + bias) + residual for each weight, and what `linear_backward` needs if `saves`.

    Args:
        x: (rows,K). It is saved only if a weight requires a gradient.
        weights: each (N,K). Several have no activation and no residual.
        dtype: autocast's, or that of `x`. Results have it, or the residual's if that is wider.
    """
    keeps_x = saves and any(map(_requires_grad, weights))
    if x.is_cpu and native.serves(x, weights, dtype):
        outs, slope = native.forward_pass(x, weights, biases, activation, residual, dtype, saves)
        return outs, (x if keeps_x else None, slope) if saves else ()

    x, outs, copies = _cast(x, dtype), [], []
    for index, weight in enumerate(weights):
        bias, copy = biases[index], None if weight.dtype is dtype else weight.to(dtype)
        bias = bias if bias is None or bias.dtype is dtype else bias.to(dtype)
        outs.append(F.linear(x, weight if copy is None else copy, bias))
        copies.append(copy)
    before = None
    if activation is not None:
        before, outs[0] = outs[0], ACTIVATIONS[activation](outs[0])
    if residual is not None:
        outs[0] = outs[0] + residual
    return outs, (x if keeps_x else None, before, *copies) if saves else ()


def linear_backward(
    grads: Sequence[Tensor],
    saved: Tensors,
    weights: Sequence[Tensor],
    activation: str | None,
    dtype: torch.dtype,
    x_dtype: torch.dtype,
    grad_x: Tensor | None,
    needs_x: bool,
    needs_weights: Sequence[bool],
    needs_biases: Sequence[bool],
) -> tuple[Tensor | None, Tensors, Tensors]:
    """The gradients of `x`, of each weight and of each bias. A bias's has its weight's dtype.

    Args:
        grads: one for each result of `linear_forward`.
        grad_x: the gradient of `x` so far, which is added to the new one and left as it is.
    """
    if len(saved) == 2:
        x, slope = saved
        return native.backward_pass(
            grads, x, slope, weights, dtype, x_dtype, grad_x, needs_x, needs_weights, needs_biases
        )

    x, before, *copies = saved
    grad_weights: list[Tensor | None] = []
    grad_biases: list[Tensor | None] = []
    for index, weight in enumerate(weights):
        grad, copy = _cast(grads[index], dtype), copies[index]
        if before is not None:
            grad = through_activation(activation, grad, before)
        if needs_x:
            grad_x = _add_product(grad_x, index > 0, grad, weight if copy is None else copy, x_dtype)
        rows = x if needs_weights[index] else None
        grad_weights.append(None if rows is None else _cast(grad.t().mm(rows), weight.dtype))
        grad_biases.append(grad.sum(0, dtype=weight.dtype) if needs_biases[index] else None)
    return grad_x, grad_weights, grad_biases


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _add_product(total: Tensor | None, is_own: bool, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return _cast(a.mm(b), dtype)
    if is_own:
        return total.addmm_(a, b) if dtype is a.dtype else total.add_(a.mm(b))
    return _cast(total.addmm(a, b) if total.dtype is a.dtype else total + a.mm(b), dtype)
