# mypy: allow-untyped-defs
"""Counter-based dropout in Triton. vitfast/ops/_dropout.py defines the mask; this computes the same bits."""

import triton
import triton.language as tl

from vitfast.ops import _dropout

_FIRST, _SECOND = tl.constexpr(_dropout.FIRST), tl.constexpr(_dropout.SECOND)


@triton.jit
def hash_rows(Seed, rows):
    return _hash(rows, tl.load(Seed), tl.load(Seed + 1))


@triton.jit
def hash_columns(Seed, columns):
    return _hash(columns, tl.load(Seed + 1), tl.load(Seed))


@triton.jit
def is_kept(row_hashes, column_hashes, threshold):
    bits = (row_hashes ^ column_hashes).to(tl.uint32) * _FIRST
    return ((bits ^ bits >> 16) * _SECOND).to(tl.int32) >= threshold


@triton.jit
def _hash(index, added, flipped):
    return _mix(_mix(index.to(tl.uint32) + added.to(tl.uint32)) ^ flipped.to(tl.uint32)).to(tl.int32)


@triton.jit
def _mix(bits):
    bits = (bits ^ bits >> 16) * _FIRST
    bits = (bits ^ bits >> 13) * _SECOND
    return bits ^ bits >> 16
