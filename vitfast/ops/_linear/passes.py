"""The dense product's forward and backward passes, for a caller that has an autograd node of its own.

Nothing here is checked, planned or recorded. Where the kernel does not serve, the products are torch's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._linear import native
from vitfast.ops._linear.reference import ACTIVATIONS, through_activation

Tensors = Sequence[Tensor | None]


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
    keeps_x = saves and any(weight.requires_grad for weight in weights)
    if native.serves(x, weights, dtype):
        outs, slope = native.forward_pass(x, weights, biases, activation, residual, dtype, saves)
        return outs, (x if keeps_x else None, slope) if saves else ()

    x, casts = _cast(x, dtype), [_cast(weight, dtype) for weight in weights]
    outs = [
        F.linear(x, weight, None if bias is None else _cast(bias, dtype))
        for weight, bias in zip(casts, biases, strict=True)
    ]
    before = None
    if activation is not None:
        before, outs[0] = outs[0], ACTIVATIONS[activation](outs[0])
    if residual is not None:
        outs[0] = outs[0] + residual
    if not saves:
        return outs, ()
    copies = [None if cast is weight else cast for cast, weight in zip(casts, weights, strict=True)]
    return outs, (x if keeps_x else None, before, *copies)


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
    grads = [_cast(grad, dtype) for grad in grads]
    if before is not None:
        grads[0] = through_activation(activation, grads[0], before)
    grad_weights: list[Tensor | None] = []
    grad_biases: list[Tensor | None] = []
    for grad, weight, copy, for_weight, for_bias in zip(
        grads, weights, copies, needs_weights, needs_biases, strict=True
    ):
        if needs_x:
            grad_x = _add_product(grad_x, grad, weight if copy is None else copy, x_dtype)
        grad_weights.append(_cast(grad.T.mm(x), weight.dtype) if for_weight and x is not None else None)
        grad_biases.append(grad.sum(0, dtype=weight.dtype) if for_bias else None)
    return grad_x, grad_weights, grad_biases


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _add_product(total: Tensor | None, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return _cast(a.mm(b), dtype)
    return _cast(total.addmm(a, b) if total.dtype is a.dtype else total + a.mm(b), dtype)
