# mypy: allow-untyped-defs
"""Attention's backward kernels. Each gradient has one writer, with no atomics, so runs repeat exactly.

`attention_grad_q` walks as forward does. It also leaves two terms a row in `Terms`: the product of the output
with its gradient, and the row's dropout hash. `attention_grad_kv` then owns a tile of key slots and streams
the queries past it. Its score tiles are transposed, keys by queries, so that they enter its products as they
lie in registers.
"""

import triton
import triton.language as tl

from vitfast.ops._attention.triton_tiles import (
    HIDDEN,
    LENGTHS,
    MASK_LAYOUT,
    Call,
    exponents,
    find_tile,
    key_positions,
    key_terms,
    load_mask,
    load_tokens,
    masked_scores,
    product,
    shows,
    split_edge,
    store_tokens,
    stream_keys,
    visible_keys,
)
from vitfast.ops._triton.dropout import hash_rows, is_kept


@triton.jit(do_not_specialize=LENGTHS + MASK_LAYOUT)
def attention_grad_q(
    q, k, v, out, grad_out, grad_q, Stats, Terms,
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
    tokens, numbers, valid = head.q_start + rows, head.first_row + rows, rows < head.queries
    hashes = hash_rows(Seed, numbers) if KIND.dropout else rows
    tile = first, load_tokens(q, head, tokens, valid, KIND), hashes
    upstream, outputs = (
        load_tokens(grad_out, head, tokens, valid, KIND),
        load_tokens(out, head, tokens, valid, KIND),
    )
    top, log_total = _load_stats(Stats, numbers, valid, KIND)

    delta = tl.sum(upstream.to(tl.float32) * outputs.to(tl.float32), 1)
    tl.store(Terms + 2 * numbers, delta, valid)
    if KIND.dropout:
        tl.store(Terms + 2 * numbers + 1, hashes.to(tl.float32, bitcast=True), valid)

    given = upstream, top[:, None], log_total[:, None], delta[:, None], keep_scale
    grads = tl.zeros(upstream.shape, tl.float32)
    grads = stream_keys(_accumulate_q, grads, given, tile, k, v, call, head, KIND, TILES)
    store_tokens(grad_q, head, tokens, valid, grads * scale, KIND)


@triton.jit
def _accumulate_q(grads, given, scores, kept, keys, values, call, KIND: tl.constexpr):
    upstream, top, log_total, delta, keep_scale = given
    grad_weights = product(upstream, tl.trans(values), None, KIND)
    weights = _weights(scores, top, log_total, call, KIND)
    return product(_grad_scores(weights, grad_weights, delta, kept, keep_scale, KIND), keys, grads, KIND)


@triton.jit(do_not_specialize=LENGTHS + MASK_LAYOUT)
def attention_grad_kv(
    q, k, v, grad_out, grad_k, grad_v, Stats, Terms,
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
    head, first = find_tile(call, 1, TILES.owned, KIND)
    if (first < 0) | (first >= head.keys):
        return
    slots, count = first + tl.arange(0, TILES.owned), visible_keys(call, head, KIND)
    valid, visible = slots < head.keys, slots < count
    positions = slots
    if KIND.listed:  # a packed sequence may outrun its mask, and so its list
        listed = valid & (slots < mask[3])
        positions = tl.where(listed, key_positions(call, head, slots, listed, KIND), slots)
    tokens = head.k_start + positions
    biases, hashes = key_terms(call, head, slots, visible, KIND)
    tile = load_tokens(k, head, tokens, visible, KIND), load_tokens(v, head, tokens, visible, KIND)
    given = tile, positions[:, None], hashes[:, None], Stats, Terms, keep_scale

    begin = first if KIND.causal else 0
    end = tl.where(first < count, head.queries, 0)  # a tile of hidden keys only writes its zeros
    zeros = tl.zeros(tile[0].shape, tl.float32)
    grads = zeros, zeros
    if KIND.masked:
        for start in range(begin, end, TILES.streamed):
            rows = start + tl.arange(0, TILES.streamed)
            terms = load_mask(call, head, rows[None, :], positions[:, None], KIND)
            if tl.max(shows(terms, KIND.additive).to(tl.int32)) > 0:
                loaded = _load_queries(q, grad_out, head, rows, end, KIND)
                grads = _accumulate_kv(grads, given, loaded, terms, call, head, KIND)
    else:
        edge = split_edge(begin, end, TILES)
        if TILES.edge:  # loaded now, so that its wait is the keys' wait
            last = _load_queries(q, grad_out, head, edge + tl.arange(0, TILES.edge), end, KIND)
        for start in range(begin, edge, TILES.streamed):
            loaded = _load_queries(q, grad_out, head, start + tl.arange(0, TILES.streamed), end, KIND)
            grads = _accumulate_kv(grads, given, loaded, biases[:, None], call, head, KIND)
        if TILES.edge:  # noqa: SIM102 (decided when compiling)
            if edge < end:
                grads = _accumulate_kv(grads, given, last, biases[:, None], call, head, KIND)

    # Slots past the visible ones were not masked. Whatever they gathered stayed in their own rows.
    store_tokens(grad_k, head, tokens, valid, tl.where(visible[:, None], grads[0] * scale, 0.0), KIND)
    store_tokens(grad_v, head, tokens, valid, tl.where(visible[:, None], grads[1] * keep_scale, 0.0), KIND)


@triton.jit
def _load_queries(q, grad_out, head, rows, end, KIND: tl.constexpr):
    """Rows past the end are zero, as are their gradients, so they add nothing without being masked."""
    tokens, valid = head.q_start + rows, rows < end
    return rows, load_tokens(q, head, tokens, valid, KIND), load_tokens(grad_out, head, tokens, valid, KIND)


@triton.jit
def _accumulate_kv(grads, given, loaded, terms, call, head, KIND: tl.constexpr):
    tile, positions, column_hashes, Stats, Terms, keep_scale = given
    rows, queries, upstream = loaded
    numbers, valid = head.first_row + rows, rows < head.queries
    top, log_total = _load_stats(Stats, numbers, valid, KIND)
    delta = tl.load(Terms + 2 * numbers, valid, 0.0)
    kept = True
    if KIND.dropout:
        row_hashes = tl.load(Terms + 2 * numbers + 1, valid, 0.0).to(tl.int32, bitcast=True)
        kept = is_kept(row_hashes[None, :], column_hashes, call.threshold)

    products = product(tile[0], tl.trans(queries), None, KIND)
    grad_weights = product(tile[1], tl.trans(upstream), None, KIND)
    scores = masked_scores(products, call, terms, rows[None, :], positions, KIND)
    weights = _weights(scores, top[None, :], log_total[None, :], call, KIND)
    grad_scores = _grad_scores(weights, grad_weights, delta[None, :], kept, keep_scale, KIND)
    if KIND.masked:
        grad_scores = tl.where(scores == HIDDEN, 0.0, grad_scores)  # a hidden value may hold NaN
    if KIND.dropout:
        weights = tl.where(kept, weights, 0.0)
    return product(grad_scores, queries, grads[0], KIND), product(weights, upstream, grads[1], KIND)


@triton.jit
def _load_stats(Stats, numbers, valid, KIND: tl.constexpr):
    top = tl.load(Stats + 2 * numbers, valid, 0.0)
    if KIND.natural:  # past the end, a large bias would otherwise give an infinite weight
        return tl.where(valid, top, -HIDDEN), tl.load(Stats + 2 * numbers + 1, valid, 0.0)
    else:
        return top, top


@triton.jit
def _weights(scores, top, log_total, call, KIND: tl.constexpr):
    powers = exponents(scores, top, call, KIND)
    return tl.exp2(powers - log_total if KIND.natural else powers)


@triton.jit
def _grad_scores(weights, grad_weights, delta, kept, keep_scale, KIND: tl.constexpr):
    if KIND.dropout:
        grad_weights = tl.where(kept, grad_weights, 0.0) * keep_scale
    return weights * (grad_weights - delta)
