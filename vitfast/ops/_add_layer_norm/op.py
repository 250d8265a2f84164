"""Add + LayerNorm's kernels as torch ops. Forward saves the sum, and each row's mean and 1 / deviation."""

from collections.abc import Callable

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._add_layer_norm import reference
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, NormBackward, sum_dtype
from vitfast.ops._library import Argument, Context
from vitfast.ops._verification import Trial, like

Outputs = tuple[Tensor, Tensor | None, Tensor | None]  # the result, the sum and the statistics
Gradients = tuple[Tensor | None, ...]


def _allocate_results(
    backend: str, store_sum: bool, x: Tensor, _: Tensor | None, residual: Tensor | None, *rest: Argument
) -> Outputs:
    total = _library.empty(x.shape, x, sum_dtype(x, residual)) if store_sum else None
    return _library.empty(x.shape, x, rest[5]), total, None


def _allocate_forward(backend: str, store_sum: bool, x: Tensor, *rest: Argument) -> Outputs:
    out, total, _ = _allocate_results(backend, store_sum, x, *rest)
    total = _library.empty((0,), x, sum_dtype(x, rest[1])) if total is None else total
    return out, total, _library.empty((x.shape[0], 2), x, torch.float32)


def _launch_forward(outputs: Outputs, backend: str, store_sum: bool, *fields: Argument) -> None:
    out, total, stats = outputs
    kernels = _library.kernels(__package__, backend)
    kernels.forward(AddLayerNorm(*fields), out, total if store_sum else None, stats)


def _allocate_backward(
    backend: str,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    columns_dtype: torch.dtype,
    total: Tensor,
    *_: Argument,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = total.shape
    return (
        _library.empty(shape, total, x_dtype),
        _library.empty((0,) if residual_dtype is None else shape, total, residual_dtype),
        _library.empty((3, shape[1]), total, columns_dtype),  # for weight, bias and x_bias
    )


def _launch_backward(
    grads: tuple[Tensor, ...],
    backend: str,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    columns_dtype: torch.dtype,
    *fields: Argument,
) -> None:
    grad_x, grad_residual, columns = grads
    kernels = _library.kernels(__package__, backend)
    kernels.backward(
        NormBackward(*fields), grad_x, None if residual_dtype is None else grad_residual, columns
    )


def _miniature(*args: Argument) -> list[object]:
    """With 37 rows. Any rate of dropout, and any eps, runs the same code."""

    def shrunk(value: Argument) -> object:
        if isinstance(value, Tensor):
            return like(value, 37, value.shape[1]) if value.dim() == 2 else like(value)
        return 0.25 * (value > 0) if isinstance(value, float) else value

    return list(map(shrunk, args))


def _with_statistics(*args: Argument) -> list[object]:
    problem = NormBackward(*args[4:])
    return [*args[:4], *problem._replace(stats=reference.row_statistics(problem.total, 0.25, problem.rms))]


forward = _library.Op(
    "_add_layer_norm_forward(str backend, bool store_sum, Tensor x, Tensor? x_bias, Tensor? residual, "
    "Tensor? weight, Tensor? bias, Tensor? seed, float dropout_p, float eps, ScalarType out_dtype, "
    "bool rms=False) -> (Tensor, Tensor, Tensor)",
    _allocate_forward,
    _launch_forward,
    _allocate_results,
    trial=Trial(
        "add_layer_norm",
        _miniature,
        _library.on_backend(_launch_forward, "stand_in"),
        fixed_sizes=lambda *args: args[2].shape[1],
    ),
)
backward = _library.Op(
    "_add_layer_norm_backward(str backend, ScalarType x_dtype, ScalarType? residual_dtype, "
    "ScalarType columns_dtype, Tensor total, Tensor stats, Tensor? weight, Tensor? seed, float dropout_p, "
    "Tensor grad_out, Tensor? grad_total, bool rms=False) -> (Tensor, Tensor, Tensor)",
    _allocate_backward,
    _launch_backward,
    trial=Trial(
        "add_layer_norm",
        _miniature,
        _library.on_backend(_launch_backward, "stand_in"),
        _with_statistics,
        fixed_sizes=lambda *args: args[4].shape[1],
    ),
)


def gradients(
    run: Callable[..., tuple[Tensor, Tensor, Tensor]],
    backend: str,
    problem: NormBackward,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    parameters_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    """Those of x, residual, x_bias, weight and bias. `run` is a way to run `backward`."""
    # Without dropout, x and the residual have the same gradient, which is then written once.
    own_dtype = None if problem.seed is None and residual_dtype is x_dtype else residual_dtype
    # A GPU writes the parameters' gradients in their own dtype, or autograd would launch a cast for each.
    columns_dtype = (backend == "triton" and parameters_dtype) or torch.float32
    grad_x, grad_sum, columns = run(backend, x_dtype, own_dtype, columns_dtype, *problem)
    grad_weight, grad_bias, grad_x_bias = columns.unbind()
    grad_residual = None if residual_dtype is None else grad_x if own_dtype is None else grad_sum
    return grad_x, grad_residual, grad_x_bias, grad_weight, grad_bias


def _save(ctx: Context, inputs: tuple[Argument, ...], output: tuple[Tensor, ...]) -> None:
    ctx.backend, ctx.stored_sum, x, x_bias, residual, weight, bias, seed, dropout_p, eps, _, rms = inputs
    _, total, stats = output
    dtypes = {tensor.dtype for tensor in (x_bias, weight, bias) if tensor is not None}
    residual_dtype = None if residual is None else residual.dtype
    ctx.dtypes = x.dtype, residual_dtype, dtypes.pop() if len(dtypes) == 1 else None
    ctx.dropout_p, ctx.eps, ctx.rms = dropout_p, eps, rms
    ctx.save_for_backward(total if ctx.stored_sum else x, stats, weight, seed)
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)  # a post-norm layer never uses the sum


def _problem(ctx: Context, grad_out: Tensor | None, grad_total: Tensor | None) -> NormBackward:
    total, stats, weight, seed = ctx.saved_tensors
    grad_out = torch.zeros_like(total) if grad_out is None else grad_out
    grad_total = grad_total if ctx.stored_sum else None
    return NormBackward(total, stats, weight, seed, ctx.dropout_p, grad_out, grad_total, ctx.rms)


def _gradients(ctx: Context, grad_out: Tensor | None, grad_total: Tensor | None, _: None) -> Gradients:
    return _in_order(ctx, gradients(backward, ctx.backend, _problem(ctx, grad_out, grad_total), *ctx.dtypes))


def _gradients_by_reference(
    ctx: Context, grad_out: Tensor | None, grad_total: Tensor | None, _: None
) -> Gradients:
    """The saved sum is the op's own output, so a second derivative flows back through the op."""
    problem = _problem(ctx, grad_out, grad_total)
    stats = reference.row_statistics(problem.total, ctx.eps, ctx.rms)
    return _in_order(ctx, reference.gradients(problem._replace(stats=stats)))


def _in_order(ctx: Context, grads: Gradients) -> Gradients:
    """The gradients that are needed, in their places among the op's arguments."""
    x, residual, x_bias, weight, bias = grads
    pairs = zip((x, x_bias, residual, weight, bias), ctx.needs_input_grad[2:7], strict=True)
    return None, None, *[grad if needed else None for grad, needed in pairs], None, None, None, None, None


_library.differentiate(forward, "add_layer_norm", _save, _gradients, _gradients_by_reference)
