"""The dense product on the CPU: csrc/cpu/product/linear.cpp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitfast.ops._linear.reference import ACTIVATION_CODES
from vitfast.ops._linear.table import torch_is_faster
from vitfast.ops._torch_state import empty_on_cpu

try:
    from vitfast import _C
except ImportError:  # torch's products serve
    _C = None  # type: ignore[assignment]


def forward(
    out: Tensor,
    slope: Tensor | None,
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    offsets: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
) -> None:
    code, in_bf16, threads = ACTIVATION_CODES[activation], dtype is torch.bfloat16, torch.get_num_threads()
    _C.linear(x, weight, scales, offsets, bias, residual, code, in_bf16, out, slope, threads)


def serves(x: Tensor, weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    if not x.is_cpu or _C is None or dtype is torch.float64 or not x.numel():
        return False
    return all(map(Tensor.numel, weights)) and not torch_is_faster(x.shape[0], 0, dtype, False)


def forward_pass(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activation: str | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    saves: bool,
) -> tuple[list[Tensor], Tensor | None]:
    rows, wide = x.shape[0], dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    outs = [_matrix(rows, weight.shape[0], wide) for weight in weights]
    slope = _matrix(rows, weights[0].shape[0], dtype) if saves and activation else None
    for out, weight, bias in zip(outs, weights, biases, strict=True):
        forward(out, slope, x, weight, None, None, bias, residual, activation, dtype)
    return outs, slope


def backward_pass(
    grads: Sequence[Tensor],
    x: Tensor | None,
    slope: Tensor | None,
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    x_dtype: torch.dtype,
    grad_x: Tensor | None,
    needs_x: bool,
    needs_weights: Sequence[bool],
    needs_biases: Sequence[bool],
) -> tuple[Tensor | None, list[Tensor | None], list[Tensor | None]]:
    grads = grads if slope is None else [grads[0] * slope]
    total = _matrix(grads[0].shape[0], weights[0].shape[1], x_dtype) if needs_x else None
    grad_weights, grad_biases = [], []
    for grad, weight, for_weight, for_bias in zip(grads, weights, needs_weights, needs_biases, strict=True):
        if total is not None:
            forward(total, None, grad, weight.T, None, None, None, grad_x, None, dtype)
            grad_x = total
        grad_weights.append(_matrix(*weight.shape, weight.dtype) if for_weight else None)
        if for_weight:
            forward(grad_weights[-1], None, grad.T, x.T, None, None, None, None, None, dtype)
        grad_biases.append(grad.sum(0, dtype=weight.dtype) if for_bias else None)
    return grad_x, grad_weights, grad_biases


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return empty_on_cpu((rows, columns), (columns, 1), dtype)
