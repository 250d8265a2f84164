# mypy: allow-untyped-defs
"""Attention's forward kernel.

A program owns a tile of one head's queries and streams the keys past it, with an online softmax in base 2.
It saves two statistics a row: the top score, and log2 of the sum of the weights. They stay apart because,
beside a large score or a penalty like finfo.min, the second would round away.
"""

import triton
import triton.language as tl

from vitfast.ops._attention.triton_tiles import (
    HIDDEN,
    VARYING,
    Call,
    find_tile,
    load_tokens,
    product,
    store_tokens,
    stream_keys,
    to_base_2,
)
from vitfast.ops._triton.dropout import hash_rows


@triton.jit(do_not_specialize=VARYING)
def attention_forward(
    q,  # (batch, heads, queries, width), with its strides
    k,  # (batch, key heads, keys, width)
    v,  # as k
    out,  # as q
    Stats,  # (batch, heads, queries, 2)
    QOffsets,  # (sequences + 1), or None unless tokens are packed
    KOffsets,
    mask,  # see Call
    Hashes,  # (keys), or None
    Seed,  # (2), or None without dropout
    sequences,
    heads,
    queries,  # in a sequence, or in all of them if packed
    keys,
    mask_sequence,  # a full mask's strides, in units
    mask_head,
    mask_row,
    mask_rows,  # and its shape
    mask_columns,
    Bias,  # contiguous (heads, bias_rows, bias_columns units), or None
    bias_rows,
    bias_columns,
    window,  # or None
    group,  # how many heads share a key head, or None for one
    threshold,  # dropout's
    keep_scale,
    scale,
    KIND: tl.constexpr,
    TILES: tl.constexpr,
):
    offsets, bias = (QOffsets, KOffsets), (Bias, bias_rows, bias_columns)
    layout = mask_sequence, mask_head, mask_row, mask_rows, mask_columns
    call = Call(
        offsets, mask, layout, bias, Hashes, sequences, heads, queries, keys, window, group, threshold, scale
    )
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
    Stats += 2 * (head.first_row + rows)
    tl.store(Stats, _finite(top), valid)
    tl.store(Stats + 1, tl.log2(total), valid)


@triton.jit
def _accumulate(state, given, scores, kept, keys, values, call, KIND: tl.constexpr):
    old_top, total, mixed = state
    top = tl.maximum(old_top, tl.max(scores, 1))
    decay = tl.exp2((old_top - _finite(top)) * to_base_2(call, KIND))
    weights = tl.exp2((scores - _finite(top)[:, None]) * to_base_2(call, KIND))
    total = total * decay + tl.sum(weights, 1)
    if KIND.dropout:
        weights = tl.where(kept, weights, 0.0)
    return top, total, product(weights, values, mixed * decay[:, None], KIND)


@triton.jit
def _finite(top):
    """Until a row has seen a key its top is -inf, and -inf less -inf would be NaN."""
    return tl.where(top == HIDDEN, 0.0, top)
