"""Add + LayerNorm's kernels as torch ops. Forward saves the sum, and each row's mean and 1 / deviation."""

from typing import Any

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._add_layer_norm import reference, stand_in
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, sum_dtype
from vitfast.ops._dropout import drop
from vitfast.ops._proof import Trial, like


def _allocate_results(backend: str, store_sum: bool, *fields: Any) -> tuple[Tensor, Tensor | None, None]:
    problem = AddLayerNorm(*fields)
    x = problem.x
    total = _library.empty(x.shape, x, sum_dtype(x, problem.residual)) if store_sum else None
    return _library.empty(x.shape, x, problem.out_dtype), total, None


def _empty_stats(x: Tensor) -> Tensor:
    return _library.empty((x.shape[0], 2), x, torch.float32)


def _allocate_forward(backend: str, store_sum: bool, *fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, _, residual = fields[:3]
    out, total, _ = _allocate_results(backend, store_sum, *fields)
    return out, _library.empty((0,), x, sum_dtype(x, residual)) if total is None else total, _empty_stats(x)


def _launch_forward(outputs: tuple[Any, ...], backend: str, store_sum: bool, *fields: Any) -> None:
    out, total, stats = outputs
    if stats is None and backend == "triton":
        stats = _empty_stats(out)
    _library.kernels(__package__, backend).forward(
        AddLayerNorm._make(fields), out, total if store_sum else None, stats
    )


def _allocate_backward(
    backend: str,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    columns_dtype: torch.dtype,
    total: Tensor,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        _library.empty(total.shape, total, x_dtype),
        _library.empty((0,) if residual_dtype is None else total.shape, total, residual_dtype),
        _library.empty((3, total.shape[1]), total, columns_dtype),  # for weight, bias and x_bias
    )


def _launch_backward(
    grads: tuple[Tensor, ...],
    backend: str,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    columns_dtype: torch.dtype,
    *inputs: Any,
) -> None:
    grad_x, grad_residual, grad_columns = grads
    _library.kernels(__package__, backend).backward(
        *inputs, grad_x, None if residual_dtype is None else grad_residual, grad_columns
    )


def _miniature(*args: Any) -> list[Any]:
    """With 37 rows. Any rate of dropout, and any eps, runs the same code."""

    def shrunk(value: Any) -> Any:
        if isinstance(value, Tensor):
            return like(value, 37, value.shape[1]) if value.dim() == 2 else like(value)
        return 0.25 * (value > 0) if isinstance(value, float) else value

    return list(map(shrunk, args))


def _with_statistics(*args: Any) -> list[Any]:
    return [*args[:5], stand_in.row_statistics(args[4], 0.25), *args[6:]]


forward = _library.Op(
    "_add_layer_norm_forward(str backend, bool store_sum, Tensor x, Tensor? x_bias, Tensor? residual, "
    "Tensor? weight, Tensor? bias, Tensor? seed, float dropout_p, float eps, ScalarType out_dtype)"
    " -> (Tensor, Tensor, Tensor)",
    _allocate_forward,
    _launch_forward,
    _allocate_results,
    trial=Trial("add_layer_norm", _miniature, _library.on_backend(_launch_forward, "stand_in")),
)
backward = _library.Op(
    "_add_layer_norm_backward(str backend, ScalarType x_dtype, ScalarType? residual_dtype, "
    "ScalarType columns_dtype, Tensor total, Tensor stats, Tensor? weight, Tensor? seed, float dropout_p, "
    "Tensor grad_out, Tensor? grad_total) -> (Tensor, Tensor, Tensor)",
    _allocate_backward,
    _launch_backward,
    trial=Trial(
        "add_layer_norm", _miniature, _library.on_backend(_launch_backward, "stand_in"), _with_statistics
    ),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    backend, stored_sum, x, x_bias, residual, weight, bias, seed, dropout_p, eps, _ = inputs
    _, total, stats = output
    ctx.settings = backend, stored_sum, x.dtype, None if residual is None else residual.dtype, dropout_p, eps
    # A GPU writes the parameters' gradients in their own dtype, or autograd would launch a cast for each.
    dtypes = {tensor.dtype for tensor in (x_bias, weight, bias) if tensor is not None}
    ctx.columns_dtype = dtypes.pop() if backend == "triton" and len(dtypes) == 1 else torch.float32
    ctx.save_for_backward(total if stored_sum else x, stats, weight, seed)
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)  # a post-norm layer never uses the sum


def _gradients(ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None, _: None) -> tuple[Any, ...]:
    backend, stored_sum, x_dtype, residual_dtype, dropout_p, _ = ctx.settings
    total, stats, weight, seed = ctx.saved_tensors
    # Without dropout, x and the residual have the same gradient, which is then written once.
    shared = seed is None and residual_dtype == x_dtype
    grad_x, grad_residual, grad_columns = backward(
        *(backend, x_dtype, None if shared else residual_dtype, ctx.columns_dtype),
        *(total, stats, weight, seed, dropout_p),
        torch.zeros_like(total) if grad_out is None else grad_out,
        grad_total if stored_sum else None,
    )
    grad_weight, grad_bias, grad_x_bias = grad_columns.unbind()
    return _needed(ctx, grad_x, grad_x_bias, grad_x if shared else grad_residual, grad_weight, grad_bias)


def _gradients_by_reference(ctx: Any, grad_out: Any, grad_total: Tensor | None, _: None) -> tuple[Any, ...]:
    """The saved sum is the op's own output, so a second derivative flows back through the op."""
    _, stored_sum, _, _, dropout_p, eps = ctx.settings
    total, _, weight, seed = ctx.saved_tensors

    def normalise(total: Tensor, weight: Tensor | None) -> Tensor:
        problem = AddLayerNorm(total, None, None, weight, None, None, 0.0, eps, torch.float32)
        return reference.add_layer_norm(problem)[0]

    grad_out = torch.zeros_like(total) if grad_out is None else grad_out
    grad_sum, grad_weight = _library.pull_back(normalise, (total, weight), grad_out)
    grad_sum = torch.zeros_like(total) if grad_sum is None else grad_sum
    if stored_sum and grad_total is not None:
        grad_sum = grad_sum + grad_total
    rows = torch.arange(len(total), device=total.device)
    grad_x = grad_sum if seed is None else drop(grad_sum, seed, dropout_p, rows)
    return _needed(ctx, grad_x, grad_x.sum(0), grad_sum, grad_weight, grad_out.sum(0))


def _needed(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of x, x_bias, residual, weight and bias, in their places among the op's arguments."""
    wanted = [grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad[2:7], strict=True)]
    return None, None, *wanted, None, None, None, None


_library.differentiate(forward, "add_layer_norm", _save, _gradients, _gradients_by_reference)
