"""Checks steps, and turns them into the instructions of csrc/cpu/engine/program.h."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vitfast.ops._backends import extension
from vitfast.ops._linear.layout import Operand
from vitfast.ops._linear.packed import PackedWeight
from vitfast.ops._linear.reference import ACTIVATION_CODES
from vitfast.ops._linear.table import has_bf16_vectors
from vitfast.ops._program import steps as words
from vitfast.ops._program.grids import Grid, grid_after
from vitfast.ops._program.kernel import PackedKernel
from vitfast.ops._program.schedule import Buffer, Instruction, Reach, Schedule
from vitfast.ops._program.steps import GridStep, Step

OWN, CREW, TEAM = Reach
TOKENS, CHOSEN = 0, 1
_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 4}  # `Dtype` in csrc/view.h
_MOST_LANES = 16
THREAD_WORK = 2**18  # the multiply-adds in a product that pay for one more thread at its barriers


class Kind(NamedTuple):
    reach: Reach = OWN  # of what it writes and reads
    reads_any_row: tuple[str, ...] = ()
    may_overwrite: tuple[str, ...] = ()


# In the order of `Instruction::op`.
KINDS = {
    "Load": Kind(),
    "Store": Kind(),
    "Embed": Kind(),
    "Pick": Kind(OWN, ("x",)),
    "Norm": Kind(may_overwrite=("x", "residual")),
    "Rotate": Kind(may_overwrite=("x",)),
    "Round": Kind(),
    "Multiply": Kind(CREW, may_overwrite=("residual", "gate")),
    "Attend": Kind(TEAM),
    "Convolve": Kind(CREW, ("x",), ("residual",)),
    "MaxPool": Kind(OWN, ("x",)),
    "RoiAlign": Kind(),
    "Mean": Kind(OWN, ("x",)),
}
_ABSENT = (-1, 0, 0)  # a buffer


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


class Assembly:
    """A program for inputs of these widths, on the instruction set in use.

    Args:
        borrow: gives the tensor whose memory the program may read in place of one that a step names.
    """

    def __init__(
        self,
        steps: Sequence[Step | GridStep],
        result: str,
        widths: Mapping[str, int],
        borrow: Callable[[Tensor], Tensor],
    ) -> None:
        self.instructions: list[Instruction] = []
        self.grids: list[Grid | None] = [Grid(), None]  # by space
        self.cache_heads: set[tuple[int, int]] = set()  # each attention's key heads, and their width
        self._widths, self._inputs, self._borrow = widths, list(widths), borrow
        self._buffers: dict[str, Buffer] = {}
        self._rounded: dict[tuple[Buffer, torch.dtype], Buffer] = {}
        self._made_in: dict[Buffer, torch.dtype] = {}  # the dtype of the last weight on the way to a buffer
        self._weights: list[Tensor | PackedWeight | PackedKernel] = []
        self._readers = Counter([result, *itertools.chain(*map(words.reads, steps))])
        self._only_in_bf16 = Counter(words.reads(step)[0] for step in steps if _reads_bf16(step))
        self._pass_space = TOKENS
        for index, step in enumerate(steps):
            try:
                getattr(self, f"_{type(step).__name__.lower()}")(step)
            except ValueError as error:
                raise ValueError(f"step {index}, a {type(step).__name__} for {step.outs}: {error}") from None
        self.result = self._read(result)
        self._emit("Store", x=self.result)
        self.slots = Schedule(self.instructions).slots

    def fields(self) -> list[Tensor | float | None]:
        """A `Program`, as csrc/cpu/engine/fields.h reads it."""
        codes = {kind: code for code, kind in enumerate(KINDS)}
        instructions = [(it.wait, it.space, codes[it.kind], *it.fields.values()) for it in self.instructions]
        slots = [(slot.space, slot.words, slot.first_phase, slot.last_phase) for slot in self.slots]
        largest = max((weight.shape.numel() for weight in self._weights), default=0)
        is_packed = not any(isinstance(weight, Tensor) for weight in self._weights)
        return list(self._flatten((instructions, slots, self._pass_space, largest / THREAD_WORK, is_packed)))

    def _flatten(self, value: object) -> Iterator[Tensor | float | None]:
        if isinstance(value, Buffer):
            yield from (self.slots.index(value.slot), value.column, value.width)
        elif isinstance(value, (list, tuple)):
            if isinstance(value, list):
                yield len(value)
            for item in value:
                yield from self._flatten(item)
        else:
            assert value is None or isinstance(value, (Tensor, int, float))
            yield value

    def _embed(self, step: words.Embed) -> None:
        tables = [self._borrow(table) for table in step.tables]
        require(tables and len(step.ids) == len(tables), "it needs a table for each of its ids")
        require(all(t.dim() == 2 and t.shape[1:] == tables[0].shape[1:] for t in tables), "its tables differ")
        out = self._write(step.outs, TOKENS, tables[0].shape[1])
        self._emit("Embed", out=out, inputs=[self._input(name) for name in step.ids], tables=tables)

    def _pick(self, step: words.Pick) -> None:
        x = self._read(step.x, space=TOKENS)
        self._emit("Pick", out=self._write(step.outs, CHOSEN, x.width), x=x)

    def _norm(self, step: words.Norm) -> None:
        adds = step.x_bias is not None or step.residual is not None
        x = self._read(step.x, step.width if adds else None)
        require(step.width > 0 and x.width % step.width == 0, f"its width must divide {x.width}")
        residual = self._residual(step.residual, x.space, x.width)
        self._emit(
            "Norm",
            out=self._write(step.outs[:1], x.space, x.width),
            sum=self._write(step.outs[1:], x.space, x.width) if step.outs[1:] else _ABSENT,
            x=x,
            residual=residual,
            width=step.width,
            **{
                name: self._vector(name, getattr(step, name), step.width)
                for name in ("weight", "bias", "x_bias")
            },
            eps=float(step.eps),
            rms=bool(step.rms),
        )

    def _rotate(self, step: words.Rotate) -> None:
        x = self._read(step.x)
        cos = self._read(step.cos, space=x.space)
        sin = self._read(step.sin, cos.width, x.space)
        require(cos.width % 2 == 0 and x.width % cos.width == 0, f"a head cannot be {cos.width} wide")
        self._emit("Rotate", out=self._write(step.outs, x.space, x.width), x=x, cos=cos, sin=sin)

    def _product(self, step: words.Product) -> None:
        require(step.activation in ACTIVATION_CODES, f"its activation must be in {tuple(ACTIVATION_CODES)}")
        weights = [self._dense(dense) for dense in step.weights]
        parts = 2 if step.gated else len(step.outs)
        require(parts and len(weights) in (1, parts), f"it needs one weight, or {parts}")
        features = [weight.shape[0] for weight, _ in weights]
        require(sum(features) % parts == 0 or len(weights) > 1, f"its weight has no {parts} equal parts")
        x = self._read(step.x)
        if len(step.outs) > 1:
            is_bare = step.activation is None and step.factor is None and step.residual is None
            require(is_bare and not step.gated, "several outs take no epilogue")
            widths = features if len(weights) > 1 else [features[0] // parts] * parts
            whole, outs = self._side_by_side(step.outs, x.space, widths)
            for out, dense in zip(outs if len(weights) > 1 else [whole], weights, strict=True):
                self._multiply(out, x, dense)
            self._made_in |= {out: self._made_in[whole] for out in outs if whole in self._made_in}
            return

        if step.gated and len(weights) == 1:
            weight, bias = weights[0]
            if not isinstance(weight, Tensor):
                raise ValueError("a packed weight cannot be cut in halves")
            weights = list(map(words.Dense, weight.chunk(2), (None, None) if bias is None else bias.chunk(2)))
        width = weights[0].weight.shape[0]
        factor, gate = self._vector("factor", step.factor, width), None
        residual = self._residual(step.residual, x.space, width)
        if step.gated:
            self._multiply(gate := Buffer(x.space, width, width), x, weights[1], factor=factor)
        out = self._write_for_readers(step.outs, x.space, width)
        self._multiply(out, x, weights[0], step.activation, gate, None if gate else factor, residual)

    def _multiply(
        self,
        out: Buffer,
        x: Buffer,
        dense: words.Dense,
        activation: str | None = None,
        gate: Buffer | None = None,
        factor: Tensor | None = None,
        residual: object = _ABSENT,
        rectifies: bool = False,
        skips_zeros: bool = False,
    ) -> None:
        weight, bias = dense
        shape = out.width, x.width
        require(weight.shape == shape, f"a weight must have shape {shape}, not {tuple(weight.shape)}")
        operand = self._operand(weight)
        dtype = operand.values.dtype
        self._emit(
            "Multiply",
            out=out,
            x=self._round(x, dtype),
            gate=gate or _ABSENT,
            residual=residual,
            weight=operand,
            bias=bias,
            factor=factor,
            activation=ACTIVATION_CODES[activation],
            rectifies=bool(rectifies),
            skips_zeros=skips_zeros,
            rounds_out=self._is_rounded(out),
        )
        self._made_in[out] = dtype

    def _round(self, x: Buffer, dtype: torch.dtype) -> Buffer:
        """The rows that weights of this dtype are multiplied by."""
        if (x, dtype) not in self._rounded and (count := _rounded_words(dtype, x.width)):
            self._rounded[x, dtype] = Buffer(x.space, x.width, count)
            self._emit("Round", out=self._rounded[x, dtype], x=x, dtype=_DTYPE_CODES[dtype])
        return self._rounded.get((x, dtype), x)

    def _write_for_readers(self, outs: Sequence[str], space: int, width: int) -> Buffer:
        """If all of them read bf16, the instruction that writes the buffer is to round it."""
        out, rounded = self._write(outs, space, width), _rounded_words(torch.bfloat16, width)
        if 2 * rounded == width and self._only_in_bf16[outs[0]] == self._readers[outs[0]]:
            out.words, self._rounded[out, torch.bfloat16] = rounded, out
        return out

    def _is_rounded(self, out: Buffer) -> bool:
        return self._rounded.get((out, torch.bfloat16)) is out

    def _attention(self, step: words.Attention) -> None:
        q, k = self._read(step.q), self._read(step.k, space=TOKENS)
        v, width = self._read(step.v, k.width, TOKENS), step.head_width
        require(width > 0 and k.width % width == 0, f"its head width must divide the keys' {k.width} columns")
        require(q.width % k.width == 0, "each head of its keys must serve as many of its queries")
        require(step.slot >= 0 and (step.window or 0) >= 0, "its slot and window must not be negative")
        is_placeless = q.space == CHOSEN and not step.causal and step.window is None
        require(q.space == TOKENS or is_placeless, "chosen queries take no causality and no window")
        self.cache_heads.add((k.width // width, width))
        self._emit(
            "Attend",
            out=self._write(step.outs, q.space, q.width),
            **{"q": q, "k": k, "v": v},
            head_width=width,
            scale=float(step.scale),
            causal=bool(step.causal),
            window=-1 if step.window is None else step.window,
            cache_slot=step.slot,
            dtype=_DTYPE_CODES[self._made_in.get(q, torch.float32)],
        )

    def _convolution(self, step: words.Convolution) -> None:
        kernel = step.kernel
        x, window = self._read(step.x, kernel.inputs), (kernel.size, step.stride, step.padding, step.dilation)
        space = self._space_after(step, x.space)
        bias = self._vector("bias", step.bias, kernel.outputs)
        residual = self._residual(step.residual, space, kernel.outputs)
        out = self._write_for_readers(step.outs, space, kernel.outputs)
        if kernel.matrix is not None and _is_pointwise(step):
            dense = words.Dense(kernel.matrix, bias)
            self._multiply(out, x, dense, residual=residual, rectifies=step.relu, skips_zeros=True)
            return
        if _reads_bf16(step):
            require(has_bf16_vectors(), "its kernel was packed for another instruction set")
            x = self._round(x, torch.bfloat16)
        self._weights.append(kernel.matrix or kernel)
        self._emit(
            "Convolve",
            **{"out": out, "x": x, "residual": residual, "weight": kernel.operand},
            **{"bias": bias, "window": window, "groups": kernel.groups, "relu": bool(step.relu)},
            rounds_out=self._is_rounded(out),
        )

    def _maxpool(self, step: words.MaxPool) -> None:
        x, window = self._read(step.x), (step.size, step.stride, step.padding, 1)
        require(2 * step.padding <= step.size, "its padding must be at most half its size")
        self._emit(
            "MaxPool",
            out=self._write(step.outs, self._space_after(step, x.space), x.width),
            x=x,
            window=window,
        )

    def _roialign(self, step: words.RoiAlign) -> None:
        require(min(step.bins, step.stride, step.samples + 1) > 0, "its bins, stride or samples are too few")
        map_input, boxes_input = self._input(step.map), self._input(step.boxes)
        space, width = self._space_after(step, TOKENS), self._widths[step.map]
        self._pass_space = space
        self._emit(
            "RoiAlign",
            out=(out := self._write_for_readers(step.outs, space, width)),
            **{"map_input": map_input, "boxes_input": boxes_input},
            **{"bins": step.bins, "samples": step.samples, "stride": step.stride},
            bias=self._vector("bias", step.bias, width),
            relu=bool(step.relu),
            rounds_out=self._is_rounded(out),
        )

    def _mean(self, step: words.Mean) -> None:
        x = self._read(step.x)
        self._emit("Mean", out=self._write(step.outs, self._space_after(step, x.space), x.width), x=x)

    def _emit(self, name: str, **fields: object) -> None:
        kind = KINDS[name]
        buffers = {key: value for key, value in fields.items() if isinstance(value, Buffer)}
        writes = [buffers.pop(key) for key in ("out", "sum") if key in buffers]
        reads = [
            (buffer, TEAM if key in kind.reads_any_row else kind.reach) for key, buffer in buffers.items()
        ]
        others = [buffer for key, buffer in buffers.items() if key not in kind.may_overwrite]
        # A row of float32 cannot give its place to a narrower one, which other threads would write across it.
        spent = (
            [b for b in buffers.values() if b not in others and b.words == writes[0].words] if writes else []
        )
        space = (writes or others)[0].space
        self.instructions.append(Instruction(name, fields, space, reads, writes, kind.reach, spent))
        if writes and (source := buffers.get("x")) in self._made_in:
            self._made_in[writes[0]] = self._made_in[source]

    def _input(self, name: str) -> int:
        require(name in self._widths, f"{name!r} must be an input, and no step may write it")
        return self._inputs.index(name)

    def _read(self, name: str, width: int | None = None, space: int | None = None) -> Buffer:
        if name not in self._buffers:
            require(name in self._widths, f"{name!r} is read before it is written")
            self._emit("Load", out=self._write((name,), TOKENS, self._widths[name]), input=self._input(name))
        buffer = self._buffers[name]
        require(width in (None, buffer.width), f"{name!r} must be {width} wide, not {buffer.width}")
        require(space in (None, buffer.space), f"{name!r} has other rows than the step needs")
        return buffer

    def _residual(self, name: str | None, space: int, width: int) -> object:
        return _ABSENT if name is None else self._read(name, width, space)

    def _write(self, outs: Sequence[str], space: int, width: int) -> Buffer:
        require(len(outs) == 1, "it has the wrong number of outs")
        require(outs[0] not in self._buffers, f"{outs[0]!r} is written twice")
        require(width > 0, f"{outs[0]!r} has no columns")
        self._buffers[outs[0]] = Buffer(space, width, width)
        return self._buffers[outs[0]]

    def _side_by_side(
        self, names: Sequence[str], space: int, widths: list[int]
    ) -> tuple[Buffer, list[Buffer]]:
        # Kernels read whole vectors, and what follows the last part must not be another thread's row.
        slack = _MOST_LANES * any(width % _MOST_LANES for width in widths)
        whole = Buffer(space, sum(widths), sum(widths) + slack)
        parts = [self._write((name,), space, width) for name, width in zip(names, widths, strict=True)]
        for part, column in zip(parts, itertools.accumulate(widths, initial=0), strict=False):
            part.whole, part.column = whole, column
        return whole, parts

    def _space_after(self, step: GridStep, space: int) -> int:
        if (grid := self.grids[space]) is None:
            raise ValueError("chosen rows are no grid")
        if (grid := grid_after(step, grid)) not in self.grids:
            self.grids.append(grid)
        return self.grids.index(grid)

    def _dense(self, dense: words.Dense) -> words.Dense:
        weight = dense.weight if isinstance(dense.weight, PackedWeight) else self._borrow(dense.weight)
        require(len(weight.shape) == 2, "a weight must be a matrix")
        return words.Dense(weight, self._vector("bias", dense.bias, weight.shape[0]))

    def _operand(self, weight: Tensor | PackedWeight) -> Operand:
        self._weights.append(weight)
        return weight.operand if isinstance(weight, PackedWeight) else Operand(weight)

    def _vector(self, name: str, values: Tensor | None, size: int) -> Tensor | None:
        if values is not None:
            values = self._borrow(values)
            require(
                values.shape == (size,), f"its {name} must have shape ({size},), not {tuple(values.shape)}"
            )
        return values


def _rounded_words(dtype: torch.dtype, width: int) -> int:
    native = extension()
    assert native is not None
    return native.rounded_words(_DTYPE_CODES[dtype], width)


def _is_pointwise(step: words.Convolution) -> bool:
    return (step.kernel.size, step.stride, step.padding) == (1, 1, 0)


def _reads_bf16(step: Step | GridStep) -> bool:
    if isinstance(step, words.Convolution):  # windows are gathered as float32
        is_in_place = step.kernel.groups > 1 or _is_pointwise(step)
        return is_in_place and step.kernel.operand.values.dtype == torch.bfloat16
    if not isinstance(step, words.Product):
        return False
    values = (w.operand.values if isinstance(w, PackedWeight) else w for w, _ in step.weights)
    return all(tensor.dtype == torch.bfloat16 for tensor in values)
