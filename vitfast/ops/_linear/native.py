"""The dense product on the CPU: csrc/cpu/product/linear.cpp."""

import torch
from torch import Tensor

from vitfast import _C
from vitfast.ops._linear.reference import ACTIVATION_CODES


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
