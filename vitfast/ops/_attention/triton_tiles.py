# mypy: allow-untyped-defs
"""What attention's Triton kernels share: finding a program's tile, loading it, and masking its scores.

q, k, v and their like arrive as (pointer, batch, head, token and channel strides). Keys are visited by
*slot*. A slot is the key's position, unless a key mask has been turned into a list (triton_masks.py).
A key that no query sees is never loaded, since it may hold anything.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vitfast.ops._attention.problem import UNIT
from vitfast.ops._triton.dropout import is_kept
from vitfast.ops._triton.rounding import as_operand, nearest_tf32

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))
COUNT, POSITIONS, BIASES, HASHES, PLANES = (tl.constexpr(plane) for plane in range(5))  # of a key list
MASK_UNIT = tl.constexpr(UNIT)  # the strides and widths of a full mask and a bias count in these
_PROBES = tl.constexpr(512)

# Triton would compile a kernel again whenever one of these became, or ceased to be, 1 or a multiple of 16.
LENGTHS = ("QOffsets", "KOffsets", "sequences", "heads", "queries", "keys")
MASK_LAYOUT = ("mask_sequence", "mask_head", "mask_row", "mask_rows", "mask_columns")
VARYING = (*LENGTHS, *MASK_LAYOUT, "bias_rows", "bias_columns", "window", "group", "threshold")


class Kind(NamedTuple):
    """What is compiled into a kernel. No length is."""

    width: int
    channels: int  # the width, padded to a power of two
    packed: bool
    causal: bool
    windowed: bool
    biased: bool
    grouped: bool
    dropout: bool
    listed: bool  # a mask that is the same for every query, read from its key list
    masked: bool  # any other mask, read tile by tile
    by_row: bool  # that mask is the same for every key, and is one unit wide
    additive: bool
    natural: bool  # scores are scaled at once; otherwise the scale, which is positive, is folded into exp2
    precision: str  # "tf32x3" for float32 at full accuracy


class Call(NamedTuple):
    """The arguments that all the kernels take."""

    offsets: tuple[tl.tensor | None, ...]  # of queries and of keys, if packed
    # A key list's (pointer, sequence, head, plane strides), or (mask, viewers, head, plane strides).
    mask: tuple[tl.tensor, ...] | None
    mask_layout: tuple[tl.tensor, ...]  # strides by sequence, head and row; then rows and columns
    bias: tuple[tl.tensor, ...] | None  # its pointer, rows and columns
    Hashes: tl.tensor | None  # dropout's, by key position, where no list holds them
    sequences: tl.tensor
    heads: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    window: tl.tensor | None
    group: tl.tensor | None
    threshold: tl.tensor
    scale: tl.tensor


class Head(NamedTuple):
    """One head of one sequence."""

    sequence: tl.tensor
    index: tl.tensor
    batch: tl.tensor
    q_start: tl.tensor
    k_start: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    first_row: tl.tensor  # its first query among all heads' queries, which numbers statistics and dropout


@triton.jit
def find_tile(call, SIDE: tl.constexpr, SIZE: tl.constexpr, KIND: tl.constexpr):
    """This program's head, and where its tile of queries (side 0) or keys (1) starts. It may lie outside.

    Heads vary fastest, so that programs that run together read whole tokens and share keys in L2.
    """
    index, tile = tl.program_id(0) % call.heads, tl.program_id(0) // call.heads
    if KIND.packed:
        tokens = call.keys if SIDE else call.queries
        sequence = _find_sequence(call.offsets[SIDE], call.sequences, tokens, tile, SIZE)
        head = head_at(call, sequence, index, KIND)
        tile -= (head.k_start if SIDE else head.q_start) // SIZE + sequence
    else:
        tiles = tl.cdiv(call.keys if SIDE else call.queries, SIZE)
        head, tile = head_at(call, tile // tiles, index, KIND), tile % tiles
    return head, tile * SIZE


@triton.jit
def head_at(call, sequence, index, KIND: tl.constexpr):
    if KIND.packed:
        q_start, queries = span(call.offsets[0], sequence, call.queries)
        k_start, keys = span(call.offsets[1], sequence, call.keys)
        batch = 0
    else:
        batch, q_start, k_start, queries, keys = sequence, 0, 0, call.queries, call.keys
    sequence, index, batch = tl.cast(sequence, tl.int64), index.to(tl.int64), tl.cast(batch, tl.int64)
    first_row = (batch * call.heads + index) * call.queries + q_start
    return Head(sequence, index, batch, q_start, k_start, queries, keys, first_row)


@triton.jit
def key_head(call, head, KIND: tl.constexpr):
    """The head of k and v that serves `head`."""
    index = (head.index.to(tl.int32) // call.group).to(tl.int64) if KIND.grouped else head.index
    return Head(
        head.sequence, index, head.batch, head.q_start, head.k_start, head.queries, head.keys, head.first_row
    )


@triton.jit
def ahead(call, KIND: tl.constexpr):
    """How far past its own position a query sees, under causality or a window."""
    return 0 if KIND.causal else call.window


@triton.jit
def in_band(call, rows, columns, KIND: tl.constexpr):
    sees = columns <= rows + ahead(call, KIND)
    if KIND.windowed:
        sees &= columns >= rows - call.window
    return sees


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
    elif KIND.causal or KIND.windowed:
        return tl.minimum(head.keys, head.queries + ahead(call, KIND))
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
    elif KIND.listed and (KIND.causal or KIND.windowed):
        return valid & (positions < head.queries + ahead(call, KIND))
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
    sequence_stride, head_stride, row_stride, mask_rows, mask_columns = call.mask_layout
    if KIND.by_row:
        columns %= MASK_UNIT
    units = head.sequence * sequence_stride + head.index * head_stride + rows.to(tl.int64) * row_stride
    inside = (rows < tl.minimum(head.queries, mask_rows)) & (columns < mask_columns * MASK_UNIT)
    return tl.load(call.mask[0] + units * MASK_UNIT + columns, inside, HIDDEN if KIND.additive else 0)


@triton.jit
def load_bias(call, index, rows, columns):
    Bias, bias_rows, bias_columns = call.bias
    units = (index.to(tl.int64) * bias_rows + rows) * bias_columns
    return tl.load(
        Bias + units * MASK_UNIT + columns, (rows < bias_rows) & (columns < bias_columns * MASK_UNIT), 0.0
    )


@triton.jit
def shows(mask, ADDITIVE: tl.constexpr):
    if ADDITIVE:
        return mask.to(tl.float32) != HIDDEN
    else:
        return mask != 0


@triton.jit
def product(a, b, total, KIND: tl.constexpr):
    a, b = as_operand(a.to(b.dtype), KIND.precision), as_operand(b, KIND.precision)
    return tl.dot(a, b, total, input_precision=KIND.precision)


@triton.jit
def score_products(queries, keys, TRANSPOSED: tl.constexpr, KIND: tl.constexpr):
    """Queries by keys, or keys by queries. Both round alike: backward must find the scores of forward."""
    if KIND.precision == "tf32x3":
        q_high, q_low = _split(queries)
        k_high, k_low = _split(keys)
        total = _pair(q_low, k_high, None, TRANSPOSED)
        return _pair(q_high, k_high, _pair(q_high, k_low, total, TRANSPOSED), TRANSPOSED)
    else:
        return _pair(as_operand(queries, KIND.precision), as_operand(keys, KIND.precision), None, TRANSPOSED)


@triton.jit
def _split(values):
    """The nearest TF32 values, and what they leave out."""
    high = nearest_tf32(values)
    return high, values - high


@triton.jit
def _pair(queries, keys, total, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return tl.dot(keys, tl.trans(queries), total, input_precision="tf32")
    else:
        return tl.dot(queries, tl.trans(keys), total, input_precision="tf32")


@triton.jit
def masked_scores(products, call, terms, rows, columns, KIND: tl.constexpr):
    """`terms` are a tile of the mask or a list's biases, and a tile of the bias. All broadcast together."""
    scores = products
    mask, bias = terms
    if KIND.natural:
        scores *= call.scale
    if KIND.biased:
        scores += bias.to(tl.float32)
    if KIND.additive:
        scores += mask.to(tl.float32)
    if KIND.masked:
        scores = tl.where(shows(mask, KIND.additive), scores, HIDDEN)
    if KIND.causal or KIND.windowed:
        scores = tl.where(in_band(call, rows, columns, KIND), scores, HIDDEN)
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
    elif KIND.windowed:
        begin = _slots_before(call, head, tile[0] - call.window, end, KIND) // MASK_UNIT * MASK_UNIT
    if KIND.causal or KIND.windowed:  # no key's position is less than its slot
        end = tl.minimum(end, tile[0] + TILES.owned + ahead(call, KIND))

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
def _slots_before(call, head, position, slots, KIND: tl.constexpr):
    """How many of the first `slots` hold keys that lie before `position`."""
    count = tl.maximum(tl.minimum(position, slots), 0)
    if KIND.listed:
        most, count = count, 0
        for start in range(0, most, _PROBES):
            probes = start + tl.arange(0, _PROBES)
            before = (probes < most) & (key_positions(call, head, probes, probes < most, KIND) < position)
            count += tl.sum(before.to(tl.int32))
    return count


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
    if KIND.masked or KIND.biased:
        start = start // MASK_UNIT * MASK_UNIT  # the same, in a form that shows alignment
    slots, rows = start + tl.arange(0, SIZE), tile[0] + tl.arange(0, tile[1].shape[0])[:, None]
    positions = key_positions(call, head, slots, slots < end, KIND)
    tokens, seen = head.k_start + positions, is_seen(call, head, slots, positions, slots < end, KIND)
    biases, hashes = key_terms(call, head, slots, slots < end, KIND)
    mask = load_mask(call, head, rows, slots[None, :], KIND) if KIND.masked else biases[None, :]
    bias = load_bias(call, head.index, rows, positions[None, :]) if KIND.biased else mask
    shared = key_head(call, head, KIND)
    keys, values = load_tokens(k, shared, tokens, seen, KIND), load_tokens(v, shared, tokens, seen, KIND)
    return positions, keys, values, (mask, bias), hashes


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
