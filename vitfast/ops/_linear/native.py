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
    is_paired: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
) -> None:
    code, in_bf16, threads = ACTIVATION_CODES[activation], dtype is torch.bfloat16, torch.get_num_threads()
    _C.linear(x, weight, scales, offsets, is_paired, bias, residual, code, in_bf16, out, slope, threads)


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
    code, in_bf16, threads = ACTIVATION_CODES[activation], dtype is torch.bfloat16, torch.get_num_threads()
    _C.linear_forward(x, weights, biases, residual, code, in_bf16, outs, slope, threads)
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
    rows, depth = grads[0].shape[0], weights[0].shape[1]
    total = _matrix(rows, depth, x_dtype) if needs_x else None
    grad_sums = None if slope is None else _matrix(rows, slope.shape[1], dtype)
    grad_weights: list[Tensor | None] = []
    grad_biases: list[Tensor | None] = []
    for weight, for_weight, for_bias in zip(weights, needs_weights, needs_biases, strict=True):
        features, own = weight.shape[0], weight.dtype
        grad_weights.append(
            empty_on_cpu((features, depth), (depth, 1), own) if for_weight and x is not None else None
        )
        grad_biases.append(empty_on_cpu((features,), (1,), own) if for_bias else None)
    in_bf16, threads = dtype is torch.bfloat16, torch.get_num_threads()
    _C.linear_backward(
        x, weights, grads, slope, grad_sums, grad_x, total, grad_weights, grad_biases, in_bf16, threads
    )
    return total if needs_x else grad_x, grad_weights, grad_biases


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return empty_on_cpu((rows, columns), (columns, 1), dtype)
