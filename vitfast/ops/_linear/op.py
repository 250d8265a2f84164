"""The dense product's kernel as a torch op. It also serves both gradients, reading its operands transposed.

Forward saves the activation's derivative, which costs little beside the activation itself.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops import _library
from vitfast.ops._linear import reference
from vitfast.ops._linear.layout import Operand


class Linear(NamedTuple):
    x: Tensor  # (rows,K), any strides
    weight: Tensor  # this and the next three are an Operand
    scales: Tensor | None
    offsets: Tensor | None
    is_paired: bool
    bias: Tensor | None
    residual: Tensor | None
    activation: str | None
    dtype: torch.dtype  # to which x and a plain weight may be rounded
    features: int
    out_dtype: torch.dtype
    saves_slope: bool


def _allocate_results(*fields: Any) -> tuple[Tensor, None]:
    problem = Linear(*fields)
    return _library.empty((problem.x.shape[0], problem.features), problem.x, problem.out_dtype), None


def _allocate(*fields: Any) -> tuple[Tensor, Tensor]:
    problem, out = Linear(*fields), _allocate_results(*fields)[0]
    return out, _library.empty(out.shape if problem.saves_slope else (0,), out, problem.dtype)


def _launch(outputs: tuple[Tensor, Tensor | None], *fields: Any) -> None:
    _library.kernels(__package__, "native").forward(
        outputs[0], outputs[1] if fields[-1] else None, *fields[:9]
    )


forward = _library.Op(
    "_linear(Tensor x, Tensor weight, Tensor? scales, Tensor? offsets, bool is_paired, Tensor? bias, "
    "Tensor? residual, str? activation, ScalarType dtype, SymInt features, ScalarType out_dtype, "
    "bool saves_slope) -> (Tensor, Tensor)",
    _allocate,
    _launch,
    _allocate_results,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    problem, slope = Linear(*inputs), output[1]
    ctx.settings = problem.activation, problem.dtype, problem.x.shape[1], problem.x.dtype
    # Where the weight is fixed, as under LoRA, only an activation's second derivative reads x.
    x = problem.x if problem.activation or problem.weight.requires_grad else None
    ctx.save_for_backward(
        x, problem.weight, problem.scales, problem.bias if problem.activation else None, slope
    )
    ctx.mark_non_differentiable(slope)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * len(Linear._fields)
    activation, dtype, depth, x_dtype = ctx.settings
    x, values, scales, _, slope = ctx.saved_tensors
    weight = reference.as_matrix(Operand(values, scales), grad_out.shape[1], depth)
    grad = grad_out * slope if activation else grad_out

    def product(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
        return forward(a, b.T, None, None, False, None, None, None, dtype, b.shape[1], out_dtype, False)[0]

    needed = ctx.needs_input_grad
    grad_x = product(grad, weight, x_dtype) if needed[0] else None
    grad_weight = product(grad.T, x, weight.dtype) if needed[1] else None
    return _in_order(ctx, grad_x, grad_weight, grad, grad_out)


def _gradients_by_reference(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * len(Linear._fields)
    activation, _, depth, _ = ctx.settings
    x, values, scales, bias, _ = ctx.saved_tensors
    weight = reference.as_matrix(Operand(values, scales), grad_out.shape[1], depth).float()
    grad: Any = grad_out.float()
    if activation:
        with torch.enable_grad():
            before = F.linear(x.float(), weight, None if bias is None else bias.float()).requires_grad_()
        (grad,) = _library.pull_back(reference.ACTIVATIONS[activation], (before,), grad)
    needed = ctx.needs_input_grad
    grad_x, grad_weight = grad @ weight if needed[0] else None, grad.T @ x.float() if needed[1] else None
    return _in_order(ctx, grad_x, grad_weight, grad, grad_out)


def _in_order(ctx: Any, grad_x: Any, grad_weight: Any, grad: Tensor, grad_out: Tensor) -> tuple[Any, ...]:
    grad_bias = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[5] else None
    grad_residual = grad_out if ctx.needs_input_grad[6] else None
    return grad_x, grad_weight, None, None, None, grad_bias, grad_residual, None, None, None, None, None


_library.differentiate(forward, "linear", _save, _gradients, _gradients_by_reference)
