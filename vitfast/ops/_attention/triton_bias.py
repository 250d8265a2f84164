# mypy: allow-untyped-defs
"""The gradient of attention's bias: that of the scores, summed over the sequences.

A program owns one tile of one head's bias, queries by keys, and streams the sequences past it. It computes
each one's scores again, as the other backward kernels do, so that it too needs no atomics.
"""

import triton
import triton.language as tl

from vitfast.ops._attention.triton_backward import grad_of_scores, load_stats, weights_of
from vitfast.ops._attention.triton_tiles import (
    HIDDEN,
    MASK_UNIT,
    VARYING,
    Call,
    head_at,
    key_head,
    load_bias,
    load_mask,
    load_tokens,
    masked_scores,
    product,
    score_products,
)
from vitfast.ops._triton.dropout import hash_columns, hash_rows, is_kept


@triton.jit(do_not_specialize=(*VARYING, "grad_rows", "grad_columns"))
def attention_grad_bias(
    q,  # (batch, heads, queries, width), with its strides
    k,  # (batch, key heads, keys, width)
    v,  # as k
    out,  # as q
    grad_out,
    Stats,  # (batch, heads, queries, 2), from forward
    Grad,  # (heads, grad_rows, grad_columns units)
    grad_rows,
    grad_columns,
    QOffsets,  # from here on, as in attention_forward, but that a mask is never a list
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
    index, tile, across = (
        tl.program_id(0) % heads,
        tl.program_id(0) // heads,
        tl.cdiv(grad_columns * MASK_UNIT, TILES.streamed),
    )
    first_row, first_column = tile // across * TILES.owned, tile % across * TILES.streamed
    rows, columns = first_row + tl.arange(0, TILES.owned), first_column + tl.arange(0, TILES.streamed)
    biases = load_bias(call, index, rows[:, None], columns[None, :])
    column_hashes = hash_columns(Seed, columns) if KIND.dropout else columns

    total = tl.zeros(biases.shape, tl.float32)
    for sequence in range(sequences):
        head = head_at(call, sequence, index, KIND)
        if (first_row < head.queries) & (first_column < head.keys):
            tokens, numbers, valid = head.q_start + rows, head.first_row + rows, rows < head.queries
            upstream = load_tokens(grad_out, head, tokens, valid, KIND)
            outputs = load_tokens(out, head, tokens, valid, KIND)
            delta = tl.sum(upstream.to(tl.float32) * outputs.to(tl.float32), 1)[:, None]
            top, log_total = load_stats(Stats, numbers, valid, KIND)
            shared, seen = key_head(call, head, KIND), columns < head.keys
            own_keys = load_tokens(k, shared, head.k_start + columns, seen, KIND)
            values = load_tokens(v, shared, head.k_start + columns, seen, KIND)

            terms = load_mask(call, head, rows[:, None], columns[None, :], KIND) if KIND.masked else biases
            products = score_products(load_tokens(q, head, tokens, valid, KIND), own_keys, False, KIND)
            scores = masked_scores(products, call, (terms, biases), rows[:, None], columns[None, :], KIND)
            weights = weights_of(scores, top[:, None], log_total[:, None], call, KIND)
            kept = True
            if KIND.dropout:
                kept = is_kept(hash_rows(Seed, numbers)[:, None], column_hashes[None, :], threshold)
            grad_weights = product(upstream, tl.trans(values), None, KIND)
            grads = grad_of_scores(weights, grad_weights, delta, kept, keep_scale, KIND)
            # Hidden keys were read, and may be NaN. That stayed in their own columns.
            total += tl.where(valid[:, None] & seen[None, :] & (scores != HIDDEN), grads, 0.0)

    Grad += (index.to(tl.int64) * grad_rows + rows[:, None]) * grad_columns * MASK_UNIT + columns[None, :]
    tl.store(Grad, total, (rows < grad_rows)[:, None] & (columns < grad_columns * MASK_UNIT)[None, :])
