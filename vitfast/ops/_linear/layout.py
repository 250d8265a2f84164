"""How a packed weight lies in memory: (strips, steps, STRIP_COLUMNS, values in a 32-bit word).

A strip is STRIP_COLUMNS output features, and a step is as many neighbouring input features as fill a word.
Both are padded with zeros. The kernel (csrc/cpu/product/linear.cpp) reads a strip from end to end.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._linear import int8

STRIP_COLUMNS = 48
_STRIPS_AT_ONCE = 4  # so that packing's own copies are small, and stay in the cache


class Operand(NamedTuple):
    """A weight as every back end receives it."""

    values: Tensor  # plain (N,K), or packed. int8 is stored as uint8
    scales: Tensor | None = None  # int8: float32, one for each column of each strip
    offsets: Tensor | None = None  # int8: what the kernel's offset of 128 on the inputs adds to each sum


def pack(weight: Tensor, dtype: torch.dtype) -> Operand:
    """`dtype` is float32, bfloat16 or int8."""
    is_int8, per_step = dtype == torch.int8, 4 // dtype.itemsize
    depth = weight.shape[1] + -weight.shape[1] % (int8.ROTATION if is_int8 else per_step)
    strips = -(-len(weight) // STRIP_COLUMNS)
    values = weight.new_empty((strips, depth // per_step, STRIP_COLUMNS, per_step), dtype=dtype)
    scales, offsets = (
        weight.new_empty(strips * STRIP_COLUMNS * is_int8, dtype=kind)
        for kind in (torch.float32, torch.int32)
    )
    for first in range(0, strips, _STRIPS_AT_ONCE):
        part = values[first : first + _STRIPS_AT_ONCE].transpose(1, 2)
        features = slice(first * STRIP_COLUMNS, (first + len(part)) * STRIP_COLUMNS)
        rows = weight[features]
        rows = F.pad(rows, (0, depth - rows.shape[1], 0, -len(rows) % STRIP_COLUMNS))
        if is_int8:
            rows, scale = int8.quantize(rows)
            scales[features], offsets[features] = scale[:, 0] / int8.ROTATION, 128 * rows.sum(1).int()
        part.copy_(rows.reshape(part.shape))
    return Operand(values.view(torch.uint8), scales, offsets) if is_int8 else Operand(values)


def unpack(values: Tensor, features: int) -> Tensor:
    """A row for each output feature, still padded. int8 rows are still rotated, and have no scales."""
    rows = values.transpose(1, 2).flatten(2).flatten(0, 1)[:features]
    return rows.to(torch.int8) if rows.dtype == torch.uint8 else rows
