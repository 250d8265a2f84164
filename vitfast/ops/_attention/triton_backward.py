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
    VARYING,
    Call,
    ahead,
    find_tile,
    is_seen,
    key_head,
    key_positions,
    key_terms,
    load_bias,
    load_mask,
    load_tokens,
    masked_scores,
    product,
    score_products,
    split_edge,
    store_tokens,
    stream_keys,
    to_base_2,
    viewer_pointers,
    visible_keys,
)
from vitfast.ops._triton.dropout import hash_rows, is_kept


@triton.jit(do_not_specialize=VARYING)
def attention_grad_q(
    q,  # (batch, heads, queries, width), with its strides
    k,  # (batch, key heads, keys, width)
    v,  # as k
    out,  # as q, and so are the next two
    grad_out,
    grad_q,
    Stats,  # (batch, heads, queries, 2), from forward
    Terms,  # the same shape, for attention_grad_kv
    QOffsets,  # from here on, as in attention_forward
    KOffsets,
    mask,
    Hashes,
    Seed,
    sequences,
    heads,
    queries,
    keys,
    mask_sequence,
    mask_head,
    mask_row,
    mask_rows,
    mask_columns,
    Bias,
    bias_rows,
    bias_columns,
    window,
    group,
    threshold,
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
    tokens, numbers, valid = head.q_start + rows, head.first_row + rows, rows < head.queries
    hashes = hash_rows(Seed, numbers) if KIND.dropout else rows
    tile = first, load_tokens(q, head, tokens, valid, KIND), hashes
    upstream, outputs = (
        load_tokens(grad_out, head, tokens, valid, KIND),
        load_tokens(out, head, tokens, valid, KIND),
    )
    top, log_total = load_stats(Stats, numbers, valid, KIND)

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
    weights = weights_of(scores, top, log_total, call, KIND)
    return product(grad_of_scores(weights, grad_weights, delta, kept, keep_scale, KIND), keys, grads, KIND)


@triton.jit(do_not_specialize=VARYING)
def attention_grad_kv(
    q,  # (batch, heads, queries, width), with its strides
    k,  # (batch, key heads, keys, width)
    v,  # as k
    grad_out,  # as q
    grad_k,  # (batch, heads, keys, width): the heads of a group are added up later
    grad_v,
    Stats,  # (batch, heads, queries, 2), from forward
    Terms,  # the same shape, from attention_grad_q
    QOffsets,  # from here on, as in attention_forward
    KOffsets,
    mask,
    Hashes,
    Seed,
    sequences,
    heads,
    queries,
    keys,
    mask_sequence,
    mask_head,
    mask_row,
    mask_rows,
    mask_columns,
    Bias,
    bias_rows,
    bias_columns,
    window,
    group,
    threshold,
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
    head, first = find_tile(call, 1, TILES.owned, KIND)
    if (first < 0) | (first >= head.keys):
        return
    slots, count = first + tl.arange(0, TILES.owned), visible_keys(call, head, KIND)
    valid, positions = slots < head.keys, slots
    if KIND.listed:  # a packed sequence may outrun its mask, and so its list
        listed = valid & (slots < mask[3])
        positions = tl.where(listed, key_positions(call, head, slots, listed, KIND), slots)
    tokens, seen = head.k_start + positions, is_seen(call, head, slots, positions, slots < count, KIND)
    biases, hashes = key_terms(call, head, slots, seen, KIND)
    shared = key_head(call, head, KIND)
    tile = load_tokens(k, shared, tokens, seen, KIND), load_tokens(v, shared, tokens, seen, KIND)
    given = tile, positions[:, None], hashes[:, None], Stats, Terms, keep_scale
    inputs = q, grad_out, biases[:, None], positions[:, None]

    begin = first if KIND.causal else 0
    end = tl.where(first < count, head.queries, 0)  # a tile of hidden keys only writes its zeros
    if KIND.masked:
        Firsts, Ends = viewer_pointers(call, head, slots)
        end = tl.minimum(tl.max(tl.load(Ends, seen, 0)), end)  # clamped, as wrong offsets mix up viewers
        begin = tl.maximum(tl.min(tl.where(seen, tl.load(Firsts, seen, 0), end)), 0)
    elif KIND.windowed:
        end = tl.minimum(tl.max(tl.where(seen, positions + window + 1, 0)), end)
        begin = tl.maximum(tl.min(tl.where(seen, positions - ahead(call, KIND), end)), 0)
    zeros = tl.zeros(tile[0].shape, tl.float32)
    grads, edge = (zeros, zeros), split_edge(begin, end, TILES)
    if TILES.edge:  # loaded now, so that its wait is the keys' wait
        last = _load_queries(inputs, call, head, edge + tl.arange(0, TILES.edge), KIND)
    for start in range(begin, edge, TILES.streamed):
        loaded = _load_queries(inputs, call, head, start + tl.arange(0, TILES.streamed), KIND)
        grads = _accumulate_kv(grads, given, loaded, call, head, KIND)
    if TILES.edge:  # noqa: SIM102 (decided when compiling)
        if edge < end:
            grads = _accumulate_kv(grads, given, last, call, head, KIND)

    # Slots that nobody sees were not masked. Whatever they gathered stayed in their own rows.
    store_tokens(grad_k, head, tokens, valid, tl.where(seen[:, None], grads[0] * scale, 0.0), KIND)
    store_tokens(grad_v, head, tokens, valid, tl.where(seen[:, None], grads[1] * keep_scale, 0.0), KIND)


@triton.jit
def _load_queries(inputs, call, head, rows, KIND: tl.constexpr):
    """Rows past the end are zero, as are their gradients, so they add nothing without being masked."""
    q, grad_out, terms, positions = inputs
    tokens, valid = head.q_start + rows, rows < head.queries
    if KIND.masked:
        terms = load_mask(call, head, rows[None, :], positions, KIND)
    queries, upstream = (
        load_tokens(q, head, tokens, valid, KIND),
        load_tokens(grad_out, head, tokens, valid, KIND),
    )
    biases = load_bias(call, head.index, rows[None, :], positions) if KIND.biased else terms
    return rows, queries, upstream, (terms, biases)


@triton.jit
def _accumulate_kv(grads, given, loaded, call, head, KIND: tl.constexpr):
    tile, positions, column_hashes, Stats, Terms, keep_scale = given
    rows, queries, upstream, terms = loaded
    numbers, valid = head.first_row + rows, rows < head.queries
    top, log_total = load_stats(Stats, numbers, valid, KIND)
    delta = tl.load(Terms + 2 * numbers, valid, 0.0)
    kept = True
    if KIND.dropout:
        row_hashes = tl.load(Terms + 2 * numbers + 1, valid, 0.0).to(tl.int32, bitcast=True)
        kept = is_kept(row_hashes[None, :], column_hashes, call.threshold)

    products = score_products(queries, tile[0], True, KIND)
    grad_weights = product(tile[1], tl.trans(upstream), None, KIND)
    scores = masked_scores(products, call, terms, rows[None, :], positions, KIND)
    weights = weights_of(scores, top[None, :], log_total[None, :], call, KIND)
    grad_scores = grad_of_scores(weights, grad_weights, delta[None, :], kept, keep_scale, KIND)
    if KIND.dropout:
        weights = tl.where(kept, weights, 0.0)
    return product(grad_scores, queries, grads[0], KIND), product(weights, upstream, grads[1], KIND)


@triton.jit
def load_stats(Stats, numbers, valid, KIND: tl.constexpr):
    top = tl.load(Stats + 2 * numbers, valid, 0.0)
    if KIND.natural:  # past the end, a large bias would otherwise give an infinite weight
        top = tl.where(valid, top, -HIDDEN)
    return top, tl.load(Stats + 2 * numbers + 1, valid, 0.0)


@triton.jit
def weights_of(scores, top, log_total, call, KIND: tl.constexpr):
    return tl.exp2(tl.fma(scores - top, to_base_2(call, KIND), -log_total))


@triton.jit
def grad_of_scores(weights, grad_weights, delta, kept, keep_scale, KIND: tl.constexpr):
    if KIND.dropout:
        return weights * tl.fma(tl.where(kept, grad_weights, 0.0), keep_scale, -delta)
    else:
        return weights * (grad_weights - delta)
