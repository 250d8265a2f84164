"""Attention on the CPU: csrc/cpu/kernels/attention.cpp."""

import torch
from torch import Tensor

from vitfast import _C
from vitfast.ops._attention.problem import Attention


def forward(problem: Attention, out: Tensor, stats: Tensor | None) -> None:
    try:
        _C.attention_forward(problem, out, stats, torch.get_num_threads())
    except ValueError:
        if problem.q_offsets is not None:
            problem.batched().spans()  # which names the argument
        raise


def backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grads: tuple[Tensor, Tensor, Tensor]
) -> None:
    _C.attention_backward(problem, out, stats, grad_out, *grads, torch.get_num_threads())


def bias_backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grad_bias: Tensor
) -> None:
    _C.attention_bias_backward(problem, out, stats, grad_out, grad_bias, torch.get_num_threads())
