"""Attention on the CPU: csrc/cpu/attention.cpp."""

from typing import Any

import torch
from torch import Tensor

from vitfast import _C
from vitfast.ops._attention.problem import Attention
from vitfast.ops._native import native_dropout


def forward(problem: Attention, out: Tensor, stats: Tensor) -> None:
    _C.attention_forward(_borrow(problem, out, stats), torch.get_num_threads())


def backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grads: tuple[Tensor, Tensor, Tensor]
) -> None:
    _C.attention_backward(_borrow(problem, out, stats), grad_out, *grads, torch.get_num_threads())


def _borrow(problem: Attention, out: Tensor, stats: Tensor) -> Any:
    q, k, v, _, q_offsets, k_offsets, seed, dropout_p, causal, scale = problem
    if q_offsets is not None:
        problem.spans()
    mask, dropout = problem.broadcast_mask(), native_dropout(seed, dropout_p)
    return _C.Attention(q, k, v, out, stats, mask, q_offsets, k_offsets, dropout, causal, scale)
