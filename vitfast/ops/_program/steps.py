"""The words of a program: a list of steps over named buffers, which an interpreter runs in order.

A buffer is a matrix with a row for each token, or after a `Pick` for each chosen token. One step writes it,
once. A buffer that no step writes is an input of the batch. Every step starts with what it writes, `outs`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, final

from torch import Tensor

from vitfast.ops._linear.packed import PackedWeight
from vitfast.ops._program.kernel import PackedKernel

Buffer = str


@final
class Dense(NamedTuple):
    weight: Tensor | PackedWeight  # (outputs, inputs)
    bias: Tensor | None = None


@final
class Embed(NamedTuple):
    """The sum, in order, of one row of each table."""

    outs: tuple[Buffer]
    ids: tuple[Buffer, ...]  # inputs, int64 (tokens)
    tables: tuple[Tensor, ...]
    padding: tuple[int | None, ...]  # each table's row that gets no gradient


@final
class Product(NamedTuple):
    """activation(x W^T + bias) * factor + residual.

    It has a weight for each of `outs`, or one weight whose rows are cut evenly among them. Several `outs`
    have no epilogue but the bias.
    """

    outs: tuple[Buffer, ...]
    x: Buffer
    weights: tuple[Dense, ...]
    activation: str | None = None
    gated: bool = False  # of two weights, or one's halves, the first is activated and the second scales it
    factor: Tensor | None = None  # (outputs), a layer scale
    residual: Buffer | None = None


@final
class Norm(NamedTuple):
    """The norm of dropout(x + x_bias) + residual. A second of `outs` is given that sum."""

    outs: tuple[Buffer] | tuple[Buffer, Buffer]
    x: Buffer
    width: int  # each run of so many columns is normalised alone: a row, or a head where nothing is added
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    rms: bool = False  # whether the mean stays in
    x_bias: Tensor | None = None
    residual: Buffer | None = None
    dropout_p: float = 0.0


@final
class Rotate(NamedTuple):
    """Rotary positions: each head's halves (a, b) become (a, b) * cos + (-b, a) * sin."""

    outs: tuple[Buffer]
    x: Buffer
    cos: Buffer  # inputs, a head wide
    sin: Buffer


@final
class Attention(NamedTuple):
    """Attention within each sequence, under the batch's mask and bias.

    `k` and `v` may have fewer heads than `q`, each for a run of its heads. `q` alone may be picked rows,
    where nothing depends on a query's place: with no causality, window, bias, or mask that has rows.
    """

    outs: tuple[Buffer]
    q: Buffer
    k: Buffer
    v: Buffer
    head_width: int
    scale: float
    causal: bool = False
    window: int | None = None  # how far to each side a query sees
    dropout_p: float = 0.0
    slot: int = 0  # its place in the batch's cache


@final
class Pick(NamedTuple):
    """The batch's chosen rows."""

    outs: tuple[Buffer]
    x: Buffer


@final
class Call(NamedTuple):
    """A function that no kernel stands in for, such as a LoRA module. Only the torch interpreter takes it."""

    outs: tuple[Buffer, ...]  # it returns a tensor, or for several a tuple
    xs: tuple[Buffer, ...]
    function: Callable[..., Tensor | tuple[Tensor, ...]]


@final
class Convolution(NamedTuple):
    """relu(x * kernel + bias + residual). This and the next three work on grids, and only natively."""

    outs: tuple[Buffer]
    x: Buffer
    kernel: PackedKernel
    bias: Tensor | None = None
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    residual: Buffer | None = None
    relu: bool = False


@final
class MaxPool(NamedTuple):
    outs: tuple[Buffer]
    x: Buffer
    size: int
    stride: int
    padding: int


@final
class RoiAlign(NamedTuple):
    """relu(ROIAlign with `aligned=False` + bias). Each sequence is a region, and becomes a grid of bins."""

    outs: tuple[Buffer]
    map: Buffer  # an input, float32 (pictures, height, width, contiguous channels)
    boxes: Buffer  # an input, float32 (sequences, 5): a picture's index, then x1, y1, x2, y2 in cells
    bins: int  # on each side
    samples: int  # for each bin and axis; 0 takes one for each cell that a bin spans
    stride: int = 1  # every so many bins are kept
    bias: Tensor | None = None
    relu: bool = False


@final
class Mean(NamedTuple):
    """One row for each sequence: the mean of its grid."""

    outs: tuple[Buffer]
    x: Buffer


Step = Embed | Product | Norm | Rotate | Attention | Pick | Call
GridStep = Convolution | MaxPool | RoiAlign | Mean


class Stored(NamedTuple):
    """Earlier keys and values. Sequences are of one length, and a call writes its own after these."""

    keys: Tensor  # contiguous float32 (slots, sequences, heads, capacity, head width)
    values: Tensor
    length: int


class Batch(NamedTuple):
    """One call's tokens, one sequence after another."""

    inputs: Mapping[Buffer, Tensor]
    sequences: int
    offsets: Tensor | None = None  # int32 (sequences + 1), where each starts. None if all have one length
    mask: Tensor | None = None  # bool or additive, broadcasts to (sequences, heads, queries, keys)
    bias: Tensor | None = None  # (1, heads, queries, keys), which every sequence adds to its scores
    chosen: Tensor | None = None  # int64, the rising rows that a `Pick` takes
    chosen_offsets: Tensor | None = None  # None if every sequence has as many
    stored: Stored | None = None
    grid: tuple[int, int] | None = None  # the height and width, if each sequence is a picture's cells


def reads(step: Step | GridStep) -> tuple[Buffer, ...]:
    if isinstance(step, RoiAlign):
        return step.boxes, step.map
    if isinstance(step, (Product, Norm, Convolution)):
        return (step.x,) if step.residual is None else (step.x, step.residual)
    if isinstance(step, Attention):
        return step.q, step.k, step.v
    if isinstance(step, Rotate):
        return step.x, step.cos, step.sin
    return step.ids if isinstance(step, Embed) else step.xs if isinstance(step, Call) else (step.x,)
