"""Attention's kernels as torch ops. Forward saves two statistics a row; backward recomputes the rest."""

from typing import Any

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._attention.problem import Attention

_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? q_offsets, Tensor? k_offsets, Tensor? seed, "
    "float dropout_p, bool causal, float scale"
)


def _empty_like(tensor: Tensor) -> Tensor:
    """Heads that were split from a projection stay interleaved, so that merging them again is a view."""
    interleaved = tensor.stride(1) < tensor.stride(2)
    return _library.empty(tensor.shape, tensor, order=(0, 2, 1, 3) if interleaved else None)


def _allocate_forward(backend: str, q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_like(q), _library.empty((*q.shape[:3], 2), q, torch.float32)


def _launch_forward(outputs: tuple[Tensor, Tensor], backend: str, *problem: Any) -> None:
    _library.kernels(__package__, backend).forward(Attention(*problem), *outputs)


def _allocate_backward(
    backend: str, out: Tensor, stats: Tensor, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_like(q), _empty_like(k), _empty_like(v)


def _launch_backward(
    grads: tuple[Tensor, ...], backend: str, out: Tensor, stats: Tensor, grad_out: Tensor, *problem: Any
) -> None:
    _library.kernels(__package__, backend).backward(Attention(*problem), out, stats, grad_out, grads)


forward = _library.define(
    f"_attention_forward(str backend, {_PROBLEM}) -> (Tensor, Tensor)", _allocate_forward, _launch_forward
)
backward = _library.define(
    f"_attention_backward(str backend, Tensor out, Tensor stats, Tensor grad_out, {_PROBLEM})"
    " -> (Tensor, Tensor, Tensor)",
    _allocate_backward,
    _launch_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, *tensors, dropout_p, causal, scale = inputs
    ctx.settings = dropout_p, causal, scale
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or each backward pass would fill a gradient for the statistics


def _gradients(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    out, stats, *tensors = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    return None, *backward(ctx.backend, out, stats, grad_out, *tensors, *ctx.settings), *[None] * 7


_library.differentiate(forward, _save, _gradients)
