"""A linear layer on a few float32 rows on the CPU, with no gradient: csrc/cpu/few_rows.cpp."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops import _library
from vitfast.ops._backends import extension

MOST_ROWS = 24

_extension: Any = functools.cache(extension)


def takes(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """All that the kernel relies on. Any other input goes to torch, which has the error messages."""
    if torch._C._len_torch_dispatch_stack():  # the kernel is no torch op, so a mode would not see it
        return False
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or not (_is_dense(x) and _is_dense(weight)):
        return False
    if bias is not None and not (bias.shape == weight.shape[:1] and _is_dense(bias)):
        return False
    return (native := _extension()) is not None and native.instruction_set() != "plain"


def product(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    columns, depth = weight.shape
    out = _library.empty((*x.shape[:-1], columns), x)
    rows, results = x.view(-1, depth), out.view(-1, columns)
    _extension().few_rows_product(rows, weight, bias, results, gelu, torch.get_num_threads())
    return out


def selftest_cases(device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    def check(rows: int, depth: int, columns: int) -> None:
        inputs = torch.randn(rows, depth), torch.randn(columns, depth) / depth**0.5, torch.randn(columns)
        expected = F.gelu(F.linear(*(tensor.double() for tensor in inputs)))
        torch.testing.assert_close(product(*inputs, gelu=True), expected.float())

    for sizes in [(1, 768, 768), (7, 83, 50), (MOST_ROWS, 3072, 100)]:
        yield "{} x {} to {}".format(*sizes), functools.partial(check, *sizes)


def _is_dense(tensor: Tensor) -> bool:
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and torch._C._has_storage(tensor)):
        return False
    return tensor.is_contiguous() and tensor.numel() > 0 and not tensor.is_neg()
