# mypy: allow-untyped-defs
"""What is worked out once from a mask, so that attention's inner loops only load it.

A mask that is the same for every query becomes a *key list* for each sequence: int32 planes that hold the
count of visible keys, then by slot their positions, biases and dropout hashes. Visible keys fill the first
slots in order, and hidden keys the last. Attention gathers the visible ones, so its work follows their
number wherever the holes lie, and what a hidden key holds is never read.

Any other mask is surveyed for its *viewers*: the range of queries that see each key. From those a tile finds,
before its loop, the range that it has to stream, and the keys that it must not read.
"""

import triton
import triton.language as tl

from vitfast.ops._attention.triton_tiles import (
    BIASES,
    COUNT,
    HASHES,
    HIDDEN,
    LENGTHS,
    MASK_LAYOUT,
    PLANES,
    POSITIONS,
    Call,
    find_tile,
    in_band,
    load_mask,
    shows,
    span,
    viewer_pointers,
)
from vitfast.ops._triton.dropout import hash_columns

CHUNK, SURVEYED = 512, 64
_CHUNK, _SURVEYED = tl.constexpr(CHUNK), tl.constexpr(SURVEYED)
_VARYING = "Mask", "Offsets", "heads", "keys", "mask_sequence", "mask_head", "mask_column", "mask_columns"


@triton.jit(do_not_specialize=_VARYING)
def attention_list_keys(
    Lists,  # (sequences, heads, PLANES, slots)
    Mask,  # (sequences, heads, 1, mask_columns)
    Offsets,  # of the keys, if packed
    Seed,  # (2), or None without dropout
    slots,
    heads,
    keys,
    mask_sequence,  # its strides
    mask_head,
    mask_column,
    mask_columns,
    ADDITIVE: tl.constexpr,
):
    """A program writes one list."""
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


@triton.jit(do_not_specialize=(*LENGTHS, *MASK_LAYOUT, "window"))
def attention_survey_mask(
    QOffsets,  # all as in attention_forward, where `heads` counts the mask's
    KOffsets,
    mask,
    sequences,
    heads,
    queries,
    keys,
    mask_sequence,
    mask_head,
    mask_row,
    mask_rows,
    mask_columns,
    window,
    KIND: tl.constexpr,
):
    """A program goes down one tile of the mask's columns, and writes their viewers."""
    offsets, layout = (QOffsets, KOffsets), (mask_sequence, mask_head, mask_row, mask_rows, mask_columns)
    call = Call(offsets, mask, layout, None, None, sequences, heads, queries, keys, window, None, 0, 0)
    head, first = find_tile(call, 1, _SURVEYED, KIND)
    if (first < 0) | (first >= head.keys):
        return
    columns = first + tl.arange(0, _SURVEYED)
    ends = tl.zeros([_SURVEYED], tl.int32)
    firsts = ends + head.queries
    for start in range(0, head.queries, _SURVEYED):
        rows = start + tl.arange(0, _SURVEYED)[:, None]
        sees = shows(load_mask(call, head, rows, columns[None, :], KIND), KIND.additive)
        if KIND.causal or KIND.windowed:
            sees &= in_band(call, rows, columns[None, :], KIND)
        firsts = tl.minimum(firsts, tl.min(tl.where(sees, rows, head.queries), 0))
        ends = tl.maximum(ends, tl.max(tl.where(sees, rows + 1, 0), 0))
    Firsts, Ends = viewer_pointers(call, head, columns)
    tl.store(Firsts, firsts, columns < head.keys)
    tl.store(Ends, ends, columns < head.keys)


@triton.jit(do_not_specialize=["keys"])
def attention_hash_keys(
    Hashes,  # (keys)
    Seed,  # (2)
    keys,
):
    """A thread of attention meets 16 columns in only 2 rows, so hashing them there would double its work."""
    positions = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    tl.store(Hashes + positions, hash_columns(Seed, positions), positions < keys)
