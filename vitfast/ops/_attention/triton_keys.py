# mypy: allow-untyped-defs
"""What is worked out once for each key, so that attention's inner loops only load it.

A mask that is the same for every query becomes a *key list* for each sequence: int32 planes that hold the
count of visible keys, then by slot their positions, biases and dropout hashes. Visible keys fill the first
slots in order, and hidden keys the last. Attention gathers the visible ones, so its work follows their
number wherever the holes lie, and what a hidden key holds is never read.
"""

import triton
import triton.language as tl

from vitfast.ops._attention.triton_tiles import BIASES, COUNT, HASHES, HIDDEN, PLANES, POSITIONS, shows, span
from vitfast.ops._triton.dropout import hash_columns

CHUNK = 512
_CHUNK = tl.constexpr(CHUNK)
_VARYING = "Mask", "Offsets", "heads", "keys", "mask_sequence", "mask_head", "mask_column", "mask_columns"


@triton.jit(do_not_specialize=_VARYING)
def attention_list_keys(
    Lists, Mask, Offsets, Seed, slots, heads, keys, mask_sequence, mask_head, mask_column, mask_columns,
    ADDITIVE: tl.constexpr,
):  # fmt: skip
    """A program writes one list of `Lists`, which is (sequences, heads, PLANES, slots)."""
    program = tl.program_id(0).to(tl.int64)
    sequence = program // heads
    List = Lists + program * PLANES * slots
    Mask += sequence * mask_sequence + program % heads * mask_head
    if Offsets is not None:
        keys = tl.minimum(span(Offsets, sequence, keys)[1], slots)

    count = 0
    for start in range(0, keys, _CHUNK):
        positions = start + tl.arange(0, _CHUNK)
        inside = positions < tl.minimum(keys, mask_columns)
        mask = tl.load(Mask + positions.to(tl.int64) * mask_column, inside, HIDDEN if ADDITIVE else 0)
        visible = shows(mask, ADDITIVE).to(tl.int32)
        before = count + tl.cumsum(visible) - visible
        Slots = List + tl.where(visible > 0, before, keys - 1 - (positions - before))
        tl.store(Slots + POSITIONS * slots, positions, positions < keys)
        if ADDITIVE:
            tl.store(Slots + BIASES * slots, mask.to(tl.float32).to(tl.int32, bitcast=True), visible > 0)
        if Seed is not None:
            tl.store(Slots + HASHES * slots, hash_columns(Seed, positions), visible > 0)
        count += tl.sum(visible)
    tl.store(List + COUNT * slots, count)


@triton.jit(do_not_specialize=["keys"])
def attention_hash_keys(Hashes, Seed, keys):
    """A thread of attention meets 16 columns in only 2 rows, so hashing them there would double its work."""
    positions = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    tl.store(Hashes + positions, hash_columns(Seed, positions), positions < keys)
