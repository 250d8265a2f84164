# mypy: allow-untyped-defs
"""Attention's forward kernel.

A program owns a tile of one head's queries and streams the keys past it, with an online softmax in base 2.
It saves two statistics a row, such that a weight is `exp2(exponents(score, first) - second)`. Only natural
scores need the second: beside a penalty like finfo.min, the logarithm of the sum would round away.
"""

import triton
import triton.language as tl

from vitfast.ops._attention.triton_tiles import (
    HIDDEN,
    LENGTHS,
    LOG2_E,
    MASK_LAYOUT,
    Call,
    exponents,
    find_tile,
    load_tokens,
    product,
    store_tokens,
    stream_keys,
)
from vitfast.ops._triton.dropout import hash_rows


@triton.jit(do_not_specialize=LENGTHS + MASK_LAYOUT)
def attention_forward(
    q, k, v, out, Stats,
    QOffsets, KOffsets, mask, Hashes, Seed, sequences, heads, queries, keys,
    mask_sequence, mask_head, mask_row, mask_rows, mask_columns, threshold, keep_scale, scale,
    KIND: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    offsets, strides, shape = (
        (QOffsets, KOffsets),
        (mask_sequence, mask_head, mask_row),
        (mask_rows, mask_columns),
    )
    call = Call(offsets, mask, Hashes, sequences, heads, queries, keys, strides, shape, threshold, scale)
    head, first = find_tile(call, 0, TILES.owned, KIND)
    if (first < 0) | (first >= head.queries):
        return
    rows = first + tl.arange(0, TILES.owned)
    valid = rows < head.queries
    hashes = hash_rows(Seed, head.first_row + rows) if KIND.dropout else rows
    tile = first, load_tokens(q, head, head.q_start + rows, valid, KIND), hashes

    top = tl.full(rows.shape, HIDDEN, tl.float32)
    state = top, tl.zeros_like(top), tl.zeros(tile[1].shape, tl.float32)
    top, total, mixed = stream_keys(_accumulate, state, None, tile, k, v, call, head, KIND, TILES)

    total = tl.where(total == 0, 1.0, total)  # a row that saw no key has mixed nothing
    store_tokens(out, head, head.q_start + rows, valid, mixed * (keep_scale / total)[:, None], KIND)
    top, log_total = _finite(top), tl.log2(total)
    Stats += 2 * (head.first_row + rows)
    tl.store(Stats, top if KIND.natural else top + log_total, valid)
    tl.store(Stats + 1, log_total if KIND.natural else 0.0, valid)


@triton.jit
def _accumulate(state, given, scores, kept, keys, values, call, KIND: tl.constexpr):
    old_top, total, mixed = state
    if KIND.natural:
        top = tl.maximum(old_top, tl.max(scores, 1))
        decay = tl.exp2((old_top - _finite(top)) * LOG2_E)
    else:
        top = tl.maximum(old_top, tl.max(scores, 1) * (call.scale * LOG2_E))
        decay = tl.exp2(old_top - _finite(top))
    weights = tl.exp2(exponents(scores, _finite(top)[:, None], call, KIND))
    total = total * decay + tl.sum(weights, 1)
    if KIND.dropout:
        weights = tl.where(kept, weights, 0.0)
    return top, total, product(weights, values, mixed * decay[:, None], KIND)


@triton.jit
def _finite(top):
    """Until a row has seen a key its top is -inf, and -inf less -inf would be NaN."""
    return tl.where(top == HIDDEN, 0.0, top)
