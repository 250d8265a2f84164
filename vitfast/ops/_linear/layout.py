"""How a packed weight lies in memory: (groups, steps, GROUP, values in a 32-bit word).

A group is GROUP output features, and a step is as many neighbouring input features as fill a word. Both are
padded with zeros. Every unit of the kernel reads this one layout, a few groups side by side.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._linear import int8
from vitfast.ops._linear.arena import Arena

GROUP = 16
_VALUES_AT_ONCE = 2**17  # so that packing's own copies are small, and stay in the cache


class Operand(NamedTuple):
    """A weight as every back end receives it."""

    values: Tensor  # plain (N,K), or packed. int8 is stored as uint8
    scales: Tensor | None = None  # int8: float32, one for each column of each group
    offsets: Tensor | None = None  # int8: what the kernel's offset of 128 on the inputs adds to each sum
    is_paired: bool = False  # int8: as `int8.quantize_weights` has it


def pack(weight: Tensor, dtype: torch.dtype, paired: bool = False, arena: Arena | None = None) -> Operand:
    """`dtype` is float32, bfloat16 or int8."""
    is_int8, per_step = dtype == torch.int8, 4 // dtype.itemsize
    depth = weight.shape[1] + -weight.shape[1] % (int8.ROTATION if is_int8 else per_step)
    groups, run = -(-len(weight) // GROUP), max(1, _VALUES_AT_ONCE // (GROUP * depth))
    count = groups * GROUP * depth // per_step
    words = (arena or Arena(4 * count)).words(count).view(groups, -1, GROUP)
    scales, offsets = (
        weight.new_empty(groups * GROUP * is_int8, dtype=kind) for kind in (torch.float32, torch.int32)
    )
    for first in range(0, groups, run):
        features = slice(first * GROUP, (first + run) * GROUP)
        rows = weight[features]
        if len(rows) % GROUP or rows.shape[1] != depth:
            rows = F.pad(rows, (0, depth - rows.shape[1], 0, -len(rows) % GROUP))
        if is_int8:
            rows, scales[features] = int8.quantize_weights(rows, paired)
            offsets[features] = 128 * rows.sum(1).int()
        in_words = rows.to(dtype).reshape(-1).view(torch.int32).view(-1, GROUP, depth // per_step)
        words[first : first + run] = in_words.transpose(1, 2)
    values = words.unsqueeze(3).view(torch.uint8 if is_int8 else dtype)
    return Operand(values, scales, offsets, paired) if is_int8 else Operand(values)


def regrouped(operand: Operand, features: int) -> Operand:
    """A weight that an earlier release packed in strips of several groups."""
    groups = -(-features // GROUP)
    values = operand.values.unflatten(2, (-1, GROUP)).transpose(1, 2).flatten(0, 1)[:groups]
    return operand._replace(values=values.clone(memory_format=torch.contiguous_format))


def unpack(values: Tensor, features: int) -> Tensor:
    """A row for each output feature, still padded. int8 rows are still rotated, and have no scales."""
    rows = values.transpose(1, 2).flatten(2).flatten(0, 1)[:features]
    return rows.to(torch.int8) if rows.dtype == torch.uint8 else rows
