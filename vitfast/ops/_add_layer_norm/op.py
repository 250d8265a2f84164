"""Add + LayerNorm's kernels as torch ops. Forward saves the sum, and each row's mean and 1 / deviation."""

from typing import Any

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, sum_dtype


def _allocate_forward(backend: str, store_sum: bool, *fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem = AddLayerNorm(*fields)
    x = problem.x
    return (
        _library.empty(x.shape, x, problem.out_dtype),
        _library.empty(x.shape if store_sum else (0,), x, sum_dtype(x, problem.residual)),
        _library.empty((x.shape[0], 2), x, torch.float32),
    )


def _launch_forward(outputs: tuple[Tensor, ...], backend: str, store_sum: bool, *fields: Any) -> None:
    out, total, stats = outputs
    _library.kernels(__package__, backend).forward(
        AddLayerNorm(*fields), out, total if store_sum else None, stats
    )


def _allocate_backward(
    backend: str, x_dtype: torch.dtype, residual_dtype: torch.dtype | None, total: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        _library.empty(total.shape, total, x_dtype),
        _library.empty((0,) if residual_dtype is None else total.shape, total, residual_dtype),
        _library.empty((3, total.shape[1]), total, torch.float32),  # for weight, bias and x_bias
    )


def _launch_backward(
    grads: tuple[Tensor, ...],
    backend: str,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    *inputs: Any,
) -> None:
    grad_x, grad_residual, grad_columns = grads
    _library.kernels(__package__, backend).backward(
        *inputs, grad_x, None if residual_dtype is None else grad_residual, grad_columns
    )


forward = _library.define(
    "_add_layer_norm_forward(str backend, bool store_sum, Tensor x, Tensor? x_bias, Tensor? residual, "
    "Tensor? weight, Tensor? bias, Tensor? seed, float dropout_p, float eps, ScalarType out_dtype)"
    " -> (Tensor, Tensor, Tensor)",
    _allocate_forward,
    _launch_forward,
)
backward = _library.define(
    "_add_layer_norm_backward(str backend, ScalarType x_dtype, ScalarType? residual_dtype, Tensor total, "
    "Tensor stats, Tensor? weight, Tensor? seed, float dropout_p, Tensor grad_out, Tensor? grad_total)"
    " -> (Tensor, Tensor, Tensor)",
    _allocate_backward,
    _launch_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.backend, ctx.stored_sum, *fields = inputs
    problem, (_, total, stats) = AddLayerNorm(*fields), output
    ctx.dropout_p, ctx.x_dtype = problem.dropout_p, problem.x.dtype
    ctx.residual_dtype = None if problem.residual is None else problem.residual.dtype
    ctx.save_for_backward(total if ctx.stored_sum else problem.x, stats, problem.weight, problem.seed)
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)  # a post-norm layer never uses the sum


def _gradients(ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None, _: None) -> tuple[Any, ...]:
    total, stats, weight, seed = ctx.saved_tensors
    grad_out = torch.zeros_like(total) if grad_out is None else grad_out
    # Without dropout, x and the residual have the same gradient, which is then written once.
    shared = seed is None and ctx.residual_dtype == ctx.x_dtype
    grad_x, grad_residual, (grad_weight, grad_bias, grad_x_bias) = backward(
        ctx.backend,
        ctx.x_dtype,
        None if shared else ctx.residual_dtype,
        total,
        stats,
        weight,
        seed,
        ctx.dropout_p,
        grad_out,
        grad_total if ctx.stored_sum else None,
    )
    grads = None, None, grad_x, grad_x_bias, grad_x if shared else grad_residual, grad_weight, grad_bias
    return *(grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad, strict=False)), *[
        None
    ] * 4


_library.differentiate(forward, _save, _gradients)
