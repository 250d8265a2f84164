# mypy: allow-untyped-defs
"""What attention's Triton kernels share: finding a program's tile, loading it, and masking its scores.

q, k, v and their like arrive as (pointer, batch, head, token and channel strides). Keys are visited by
*slot*. A slot is the key's position, unless a key mask has been turned into a list (triton_masks.py).
A key that no query sees is never loaded, since it may hold anything.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vitfast.ops._triton.dropout import is_kept

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))
COUNT, POSITIONS, BIASES, HASHES, PLANES = (tl.constexpr(plane) for plane in range(5))  # of a key list
MASK_UNIT = tl.constexpr(16)  # a full mask's strides and width count this many elements, so it loads wide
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
    by_row: bool  # that mask is the same for every key, and is one unit wide
    additive: bool
    natural: bool  # scores are scaled at once; otherwise the scale, which is positive, is folded into exp2
    precision: str  # "tf32x3" for float32 at full accuracy


class Call(NamedTuple):
    """The arguments that all three kernels take."""

    offsets: Any  # of queries and of keys, if packed
    mask: (
        Any  # a key list's (pointer, sequence, head, plane strides), or (mask, viewers, head, plane strides)
    )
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
    elif KIND.causal:
        return tl.minimum(head.keys, head.queries)
    else:
        return head.keys


@triton.jit
def key_positions(call, head, slots, valid, KIND: tl.constexpr):
    if KIND.listed:
        return tl.load(list_plane(call, head, POSITIONS) + slots, valid, 0)
    else:
        return slots


@triton.jit
def viewer_pointers(call, head, slots):
    """Under a full mask: where the first query that sees each key is noted, and where the last one's end."""
    _, Viewers, head_stride, plane_stride = call.mask
    Viewers += head.index * head_stride + head.batch * call.keys + head.k_start + slots
    return Viewers, Viewers + plane_stride


@triton.jit
def is_seen(call, head, slots, positions, valid, KIND: tl.constexpr):
    """Which of the `valid` slots some query sees."""
    if KIND.masked:
        return tl.load(viewer_pointers(call, head, slots)[1], valid, 0) > 0
    elif KIND.listed and KIND.causal:
        return valid & (positions < head.queries)
    else:
        return valid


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
    """A tile of the mask. Rows outside the sequence, and all that lies outside the mask, are hidden."""
    sequence_stride, head_stride, row_stride = call.mask_strides
    if KIND.by_row:
        columns %= MASK_UNIT
    units = head.sequence * sequence_stride + head.index * head_stride + rows.to(tl.int64) * row_stride
    inside = (rows < tl.minimum(head.queries, call.mask_shape[0])) & (
        columns < call.mask_shape[1] * MASK_UNIT
    )
    return tl.load(call.mask[0] + units * MASK_UNIT + columns, inside, HIDDEN if KIND.additive else 0)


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
def score_products(queries, keys, TRANSPOSED: tl.constexpr, KIND: tl.constexpr):
    """Queries by keys, or keys by queries. Both round alike: backward must find the scores of forward."""
    if KIND.precision == "tf32x3":
        q_high, q_low = _split(queries)
        k_high, k_low = _split(keys)
        total = _pair(q_low, k_high, None, TRANSPOSED)
        return _pair(q_high, k_high, _pair(q_high, k_low, total, TRANSPOSED), TRANSPOSED)
    else:
        return _pair(queries, keys, None, TRANSPOSED)


@triton.jit
def _split(values):
    """The nearest TF32 values, and what they leave out."""
    high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def _pair(queries, keys, total, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return tl.dot(keys, tl.trans(queries), total, input_precision="tf32")
    else:
        return tl.dot(queries, tl.trans(keys), total, input_precision="tf32")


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
def to_base_2(call, KIND: tl.constexpr):
    """What turns a difference of scores into a power of 2.

    Scores are always shifted before it scales them. A large product would lose its distance from the top to
    rounding, and finfo.min would overflow.
    """
    return LOG2_E if KIND.natural else call.scale * LOG2_E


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
    begin, end = 0, visible_keys(call, head, KIND)
    if KIND.masked:
        begin, end = _keys_in_view(call, head, tile[0], end, TILES.owned)
    if KIND.causal:
        end = tl.minimum(end, tile[0] + TILES.owned)  # no key's position is less than its slot

    edge = split_edge(begin, end, TILES)
    if TILES.edge:  # loaded now, so that its wait is the queries' wait
        last = _load_keys(k, v, call, head, tile, edge, end, TILES.edge, KIND)
    for start in range(begin, edge, TILES.streamed):
        loaded = _load_keys(k, v, call, head, tile, start, end, TILES.streamed, KIND)
        state = _step(STEP, state, given, tile, loaded, call, start, end, KIND)
    if TILES.edge:  # noqa: SIM102 (decided when compiling)
        if edge < end:
            state = _step(STEP, state, given, tile, last, call, edge, end, KIND)
    return state


@triton.jit
def _keys_in_view(call, head, first_row, keys, ROWS: tl.constexpr):
    """The range of keys outside which a full mask hides everything from a tile of queries."""
    begin, end = keys, 0
    for start in range(0, keys, _PROBES):
        slots = start + tl.arange(0, _PROBES)
        Firsts, Ends = viewer_pointers(call, head, slots)
        firsts, ends = tl.load(Firsts, slots < keys, 0), tl.load(Ends, slots < keys, 0)
        in_view = (firsts < first_row + ROWS) & (ends > first_row)
        begin = tl.minimum(begin, tl.min(tl.where(in_view, slots, keys)))
        end = tl.maximum(end, tl.max(tl.where(in_view, slots + 1, 0)))
    return tl.minimum(begin, end) // MASK_UNIT * MASK_UNIT, end


@triton.jit
def _load_keys(k, v, call, head, tile, start, end, SIZE: tl.constexpr, KIND: tl.constexpr):
    """All that a step reads. None of it is loaded under a branch, where it could not be prefetched."""
    slots = start + tl.arange(0, SIZE)
    if KIND.masked:
        slots = start // MASK_UNIT * MASK_UNIT + tl.arange(
            0, SIZE
        )  # the same, in a form that shows alignment
    positions = key_positions(call, head, slots, slots < end, KIND)
    tokens, seen = head.k_start + positions, is_seen(call, head, slots, positions, slots < end, KIND)
    biases, hashes = key_terms(call, head, slots, slots < end, KIND)
    terms = biases[None, :]
    if KIND.masked:
        rows = tile[0] + tl.arange(0, tile[1].shape[0])
        terms = load_mask(call, head, rows[:, None], slots[None, :], KIND)
    keys, values = load_tokens(k, head, tokens, seen, KIND), load_tokens(v, head, tokens, seen, KIND)
    return positions, keys, values, terms, hashes


@triton.jit
def _step(STEP: tl.constexpr, state, given, tile, loaded, call, start, end, KIND: tl.constexpr):
    first, queries, row_hashes = tile
    positions, keys, values, terms, hashes = loaded
    rows, slots = first + tl.arange(0, queries.shape[0]), start + tl.arange(0, keys.shape[0])

    products = score_products(queries, keys, False, KIND)
    scores = masked_scores(products, call, terms, rows[:, None], positions[None, :], KIND)
    if end - start < keys.shape[0]:  # a branch, so that only the last step pays for this
        scores = tl.where(slots[None, :] < end, scores, HIDDEN)
    kept = is_kept(row_hashes[:, None], hashes[None, :], call.threshold) if KIND.dropout else True
    return STEP(state, given, scores, kept, keys, values, call, KIND)
