# mypy: allow-untyped-defs
"""Tensor cores cut float32 short to TF32, which would make every product a little too small."""

import triton
import triton.language as tl


@triton.jit
def nearest_tf32(values):
    """A NaN may come out as anything."""
    return ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def as_operand(values, PRECISION: tl.constexpr):
    """What a `tl.dot` of this precision should be given."""
    if values.dtype == tl.float32 and PRECISION == "tf32":
        return tl.where(values == values, nearest_tf32(values), values)
    else:
        return values
