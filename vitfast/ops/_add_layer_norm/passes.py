"""Add + LayerNorm's two passes, for a caller that has an autograd node of its own.

They take rows, in plain eager execution. Nothing is checked or recorded.
"""

import torch
from torch import Tensor

from vitfast.ops._add_layer_norm import op, reference
from vitfast.ops._add_layer_norm.api import IN_TORCH, MAX_GPU_WIDTH, backend_for
from vitfast.ops._add_layer_norm.problem import AddLayerNorm, NormBackward, sum_dtype
from vitfast.ops._dropout import draw_seed

Saved = tuple[Tensor | None, ...]


def norm_backend(like: Tensor, width: int) -> str:
    """For the two passes. It holds for tokens of any number."""
    return backend_for(like, width > MAX_GPU_WIDTH)


def norm_forward(
    backend: str,
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dropout_p: float,
    out_dtype: torch.dtype | None,
    keeps_sum: bool,
    saves: bool,
) -> tuple[Tensor, Tensor | None, Saved]:
    """The result of `add_layer_norm`, the sum if it `keeps_sum`, and what it `saves` for `norm_backward`.

    With nothing to add, the sum is `x` itself. On the back end "torch", only autograd has gradients.
    """
    assert not (saves and backend == "torch")
    seed = draw_seed(dropout_p, x.device) if dropout_p and backend != "torch" else None
    fields = x, x_bias, residual, weight, bias, seed, dropout_p, eps, out_dtype or sum_dtype(x, residual), rms
    if backend in IN_TORCH:
        (out, total), stats = IN_TORCH[backend](AddLayerNorm(*fields)), None
    else:
        adds = x_bias is not None or residual is not None or seed is not None
        out, total, stats = op.forward.run(backend, adds and (keeps_sum or saves), *fields, saves=saves)
        total = total if adds else x
    return out, total if keeps_sum else None, (total, stats, weight, seed) if saves else ()


def norm_backward(
    backend: str,
    grad_out: Tensor | None,
    grad_total: Tensor | None,
    saved: Saved,
    eps: float,
    rms: bool,
    dropout_p: float,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    """The gradients of x, residual, x_bias, weight and bias. The first two may be one tensor.

    The last three come whether or not there was such a parameter, in the weight's dtype or a wider one.
    """
    total, stats, weight, seed = saved
    assert total is not None
    grad_out = torch.zeros_like(total) if grad_out is None else grad_out
    if stats is not None:
        problem = NormBackward(total, stats, weight, seed, dropout_p, grad_out, grad_total, rms)
        parameters_dtype = None if weight is None else weight.dtype
        return op.gradients(op.backward.run, backend, problem, x_dtype, residual_dtype, parameters_dtype)
    stats = reference.row_statistics(total, eps, rms)
    problem = NormBackward(total, stats, weight, seed, dropout_p, grad_out, grad_total, rms)
    grad_x, grad_sum, grad_x_bias, grad_weight, grad_bias = reference.gradients(problem)
    grad_residual = None if residual_dtype is None else grad_sum.to(residual_dtype)
    return grad_x.to(x_dtype), grad_residual, grad_x_bias, grad_weight, grad_bias
