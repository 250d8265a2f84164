# mypy: allow-untyped-defs
"""What attention's Triton kernels share: finding a program's tile, loading it, and masking its scores.

q, k, v and their like arrive as (pointer, batch, head, token and channel strides). Keys are visited by
*slot*. A slot is the key's position, unless a key mask has been turned into a list (triton_keys.py).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vitfast.ops._triton.dropout import is_kept

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))
COUNT, POSITIONS, BIASES, HASHES, PLANES = (tl.constexpr(plane) for plane in range(5))  # of a key list
_PROBES = tl.constexpr(512)

# Triton would compile a kernel again whenever one of these became, or ceased to be, 1 or a multiple of 16.
LENGTHS = ("QOffsets", "KOffsets", "sequences", "heads", "queries", "keys", "threshold")
MASK_LAYOUT = ("mask_sequence", "mask_head", "mask_row", "mask_rows", "mask_columns")


class Kind(NamedTuple):
    """What is compiled into a kernel. No length is."""

    width: int
    channels: int  # the width, padded to a power of two
    packed: bool
    causal: bool
    dropout: bool
    listed: bool  # a mask that is the same for every query, read from its key list
    masked: bool  # any other mask, read tile by tile
    additive: bool
    natural: bool  # scores are scaled at once; otherwise the scale, which is positive, is folded into exp2
    precision: str


class Call(NamedTuple):
    """The arguments that all three kernels take."""

    offsets: Any  # of queries and of keys, if packed
    mask: Any  # (pointer, column stride), or a key list's (pointer, sequence, head and plane strides)
    Hashes: Any  # dropout's, by key position, where no list holds them
    sequences: Any
    heads: Any
    queries: Any
    keys: Any
    mask_strides: Any  # by sequence, head and row
    mask_shape: Any  # rows and columns
    threshold: Any
    scale: Any


class Head(NamedTuple):
    """One head of one sequence."""

    sequence: Any
    index: Any
    batch: Any
    q_start: Any
    k_start: Any
    queries: Any
    keys: Any
    first_row: Any  # its first query among all heads' queries, which numbers statistics and dropout


@triton.jit
def find_tile(call, SIDE: tl.constexpr, SIZE: tl.constexpr, KIND: tl.constexpr):
    """This program's head, and where its tile of queries (side 0) or keys (1) starts. It may lie outside.

    Heads vary fastest, so that programs that run together read whole tokens and share keys in L2.
    """
    index, tile = tl.program_id(0) % call.heads, tl.program_id(0) // call.heads
    if KIND.packed:
        tokens = call.keys if SIDE else call.queries
        sequence = _find_sequence(call.offsets[SIDE], call.sequences, tokens, tile, SIZE)
        q_start, queries = span(call.offsets[0], sequence, call.queries)
        k_start, keys = span(call.offsets[1], sequence, call.keys)
        tile -= (k_start if SIDE else q_start) // SIZE + sequence
        batch = 0
    else:
        tiles = tl.cdiv(call.keys if SIDE else call.queries, SIZE)
        sequence, tile = tile // tiles, tile % tiles
        batch, q_start, k_start, queries, keys = sequence, 0, 0, call.queries, call.keys
    sequence, index, batch = sequence.to(tl.int64), index.to(tl.int64), tl.cast(batch, tl.int64)
    first_row = (batch * call.heads + index) * call.queries + q_start
    return Head(sequence, index, batch, q_start, k_start, queries, keys, first_row), tile * SIZE


@triton.jit
def _find_sequence(Offsets, sequences, tokens, tile, SIZE: tl.constexpr):
    """Sequence i owns the tiles from `offsets[i] // SIZE + i` on: as many as it needs, or one more."""
    low, count = 0, sequences
    while count > 1:
        step = tl.cdiv(count, _PROBES)
        probes = tl.arange(0, _PROBES) * step
        starts = tl.load(Offsets + low + probes, probes < count, 0)
        reached = (probes < count) & (
            tl.minimum(tl.maximum(starts, 0), tokens) // SIZE + low + probes <= tile
        )
        skipped = tl.max(tl.where(reached, probes, 0))
        low, count = low + skipped, tl.minimum(step, count - skipped)
    return low


@triton.jit
def span(Offsets, sequence, tokens):
    """A sequence's start and length. Nothing has checked the offsets, so they are clamped."""
    start = tl.minimum(tl.maximum(tl.load(Offsets + sequence), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(Offsets + sequence + 1), start), tokens)
    return start, end - start


@triton.jit
def _token_pointers(tensor, head, tokens, valid, KIND: tl.constexpr):
    Base, batch_stride, head_stride, token_stride, channel_stride = tensor
    channels = tl.arange(0, KIND.channels)[None, :]
    Base += head.batch * batch_stride + head.index * head_stride
    pointers = Base + tokens[:, None].to(tl.int64) * token_stride + channels.to(tl.int64) * channel_stride
    if KIND.width == KIND.channels:
        return pointers, valid[:, None]
    else:
        return pointers, valid[:, None] & (channels < KIND.width)


@triton.jit
def load_tokens(tensor, head, tokens, valid, KIND: tl.constexpr):
    pointers, valid = _token_pointers(tensor, head, tokens, valid, KIND)
    return tl.load(pointers, valid, 0.0)


@triton.jit
def store_tokens(tensor, head, tokens, valid, values, KIND: tl.constexpr):
    pointers, valid = _token_pointers(tensor, head, tokens, valid, KIND)
    tl.store(pointers, values.to(pointers.dtype.element_ty), valid)


@triton.jit
def list_plane(call, head, PLANE: tl.constexpr):
    List, sequence_stride, head_stride, plane_stride = call.mask
    return List + head.sequence * sequence_stride + head.index * head_stride + PLANE * plane_stride


@triton.jit
def visible_keys(call, head, KIND: tl.constexpr):
    """How many slots some query may see. They come first."""
    if KIND.listed:
        return tl.load(list_plane(call, head, COUNT))
    else:
        return head.keys


@triton.jit
def key_positions(call, head, slots, valid, KIND: tl.constexpr):
    if KIND.listed:
        return tl.load(list_plane(call, head, POSITIONS) + slots, valid, 0)
    else:
        return slots


@triton.jit
def key_terms(call, head, slots, valid, KIND: tl.constexpr):
    """Each slot's bias and dropout hash. What a kernel does not use is never computed."""
    biases, hashes = slots, slots
    if KIND.listed and KIND.additive:
        biases = tl.load(list_plane(call, head, BIASES) + slots, valid, 0).to(tl.float32, bitcast=True)
    if KIND.dropout:
        hashes = tl.load((list_plane(call, head, HASHES) if KIND.listed else call.Hashes) + slots, valid, 0)
    return biases, hashes


@triton.jit
def load_mask(call, head, rows, columns, KIND: tl.constexpr):
    """A tile of the mask. All that lies outside the sequence, or outside the mask, is hidden."""
    Mask, column_stride = call.mask
    sequence_stride, head_stride, row_stride = call.mask_strides
    Mask += head.sequence * sequence_stride + head.index * head_stride
    inside = rows < tl.minimum(head.queries, call.mask_shape[0])
    inside &= columns < tl.minimum(head.keys, call.mask_shape[1])
    pointers = Mask + rows.to(tl.int64) * row_stride + columns.to(tl.int64) * column_stride
    return tl.load(pointers, inside, HIDDEN if KIND.additive else 0)


@triton.jit
def shows(mask, ADDITIVE: tl.constexpr):
    if ADDITIVE:
        return mask.to(tl.float32) != HIDDEN
    else:
        return mask != 0


@triton.jit
def product(a, b, total, KIND: tl.constexpr):
    return tl.dot(a.to(b.dtype), b, total, input_precision=KIND.precision)


@triton.jit
def masked_scores(products, call, mask, rows, columns, KIND: tl.constexpr):
    """`mask` is a tile of the mask, or a list's biases. It and the positions broadcast against `products`."""
    scores = products
    if KIND.natural:
        scores *= call.scale
    if KIND.additive:
        scores += mask.to(tl.float32)
    if KIND.masked:
        scores = tl.where(shows(mask, KIND.additive), scores, HIDDEN)
    if KIND.causal:
        scores = tl.where(columns <= rows, scores, HIDDEN)
    return scores


@triton.jit
def exponents(scores, top, call, KIND: tl.constexpr):
    """log2 of exp(score - top). Natural scores are shifted first: finfo.min times log2(e) would overflow."""
    if KIND.natural:
        return (scores - top) * LOG2_E
    else:
        return scores * (call.scale * LOG2_E) - top


@triton.jit
def split_edge(start, end, TILES: tl.constexpr):
    """Where the whole steps end. 197 tokens are three steps of 64 and an edge of 16, not four of 64."""
    remainder = tl.maximum(end - start, 0) % TILES.streamed
    return tl.where(remainder <= TILES.edge, end - remainder, end)


@triton.jit
def stream_keys(
    STEP: tl.constexpr, state, given, tile, k, v, call, head, KIND: tl.constexpr, TILES: tl.constexpr
):
    """Fold `state = STEP(state, given, scores, kept, keys, values, ...)` over the keys that a tile sees.

    `tile` is its first row, its queries and their dropout hashes.
    """
    end = visible_keys(call, head, KIND)
    if KIND.causal:
        end = tl.minimum(end, tile[0] + TILES.owned)  # no key's position is less than its slot

    if KIND.masked:
        rows = tile[0] + tl.arange(0, TILES.owned)
        for start in range(0, end, TILES.streamed):
            slots = start + tl.arange(0, TILES.streamed)
            mask = load_mask(call, head, rows[:, None], slots[None, :], KIND)
            seen = tl.max(shows(mask, KIND.additive).to(tl.int32), 0)
            if tl.max(seen) > 0:
                loaded = _load_keys(k, v, call, head, slots, seen > 0, KIND)  # an unseen key may hold NaN
                state = _step(STEP, state, given, tile, loaded, mask, call, head, start, end, KIND)
    else:
        edge = split_edge(0, end, TILES)
        if TILES.edge:  # loaded now, so that its wait is the queries' wait
            edge_slots = edge + tl.arange(0, TILES.edge)
            last = _load_keys(k, v, call, head, edge_slots, edge_slots < end, KIND)
        for start in range(0, edge, TILES.streamed):
            slots = start + tl.arange(0, TILES.streamed)
            loaded = _load_keys(k, v, call, head, slots, slots < end, KIND)
            state = _step(STEP, state, given, tile, loaded, None, call, head, start, end, KIND)
        if TILES.edge:  # noqa: SIM102 (decided when compiling)
            if edge < end:
                state = _step(STEP, state, given, tile, last, None, call, head, edge, end, KIND)
    return state


@triton.jit
def _load_keys(k, v, call, head, slots, valid, KIND: tl.constexpr):
    positions = key_positions(call, head, slots, valid, KIND)
    tokens = head.k_start + positions
    return positions, load_tokens(k, head, tokens, valid, KIND), load_tokens(v, head, tokens, valid, KIND)


@triton.jit
def _step(STEP: tl.constexpr, state, given, tile, loaded, mask, call, head, start, end, KIND: tl.constexpr):
    first, queries, row_hashes = tile
    positions, keys, values = loaded
    rows, slots = first + tl.arange(0, queries.shape[0]), start + tl.arange(0, keys.shape[0])
    biases, hashes = key_terms(call, head, slots, slots < end, KIND)

    products = product(queries, tl.trans(keys), None, KIND)
    terms = mask if KIND.masked else biases[None, :]
    scores = masked_scores(products, call, terms, rows[:, None], positions[None, :], KIND)
    if not KIND.masked:  # noqa: SIM102 (decided when compiling)
        if end - start < keys.shape[0]:  # a branch, so that only the last step pays for this
            scores = tl.where(slots[None, :] < end, scores, HIDDEN)
    kept = is_kept(row_hashes[:, None], hashes[None, :], call.threshold) if KIND.dropout else True
    return STEP(state, given, scores, kept, keys, values, call, KIND)
