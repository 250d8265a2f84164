"""The native interpreter: a whole program in one call, with no gradient. See csrc/cpu/engine."""

import operator
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._backends import extension, has_kernel
from vitfast.ops._checks import FLOATS
from vitfast.ops._digests import digest_of_layouts
from vitfast.ops._linear.packed import PackedWeight
from vitfast.ops._linear.table import torch_is_faster
from vitfast.ops._program import steps as words
from vitfast.ops._program.assembler import CHOSEN, Assembly, require
from vitfast.ops._program.grids import Grid, grid_after
from vitfast.ops._program.kernel import PackedKernel
from vitfast.ops._program.steps import Batch, GridStep, Step
from vitfast.ops._signatures import signature
from vitfast.ops._torch_state import without_subclass_functions

_MANY_ROWS = 128
_ON_CPU = torch.empty(0, device="cpu")


def _release_threads() -> None:
    """A child has none of its parent's OpenMP threads, and libgomp would wait for them for ever."""
    if (native := extension()) is not None:
        native.release_threads()


os.register_at_fork(before=_release_threads)


class StaleProgram(RuntimeError):
    """A tensor of a `NativeProgram` has become one that it cannot read."""


def native_obstacle(steps: Sequence[Step | GridStep]) -> str | None:
    """Why a `NativeProgram` cannot run these steps, or should not. None if it can."""
    if not has_kernel("linear", _ON_CPU):
        return "the native back end is not in use"
    with without_subclass_functions():
        return _obstacle(steps) or _torch_is_faster(steps)


def _obstacle(steps: Sequence[Step | GridStep]) -> str | None:
    for step in steps:
        if isinstance(step, words.Call):
            return "a module must be called"
        if getattr(step, "dropout_p", 0):
            return "dropout is on"
    for part in _parts(steps):
        if isinstance(part, PackedWeight):
            if not part.is_native:
                return "torch multiplies weights of this type on this processor"
        elif not part.is_cpu or signature(part) is None:
            return "a weight is not plain memory on the CPU"
        elif part.dtype not in FLOATS[:3]:
            return f"no kernel takes {part.dtype}"
    if any(weight.dtype == torch.float16 or not weight.numel() for weight in _plain_weights(steps)):
        return "torch multiplies weights of this type on this processor"
    return None


def _torch_is_faster(steps: Sequence[Step | GridStep]) -> str | None:
    if any(torch_is_faster(_MANY_ROWS, w.numel(), w.dtype, trains=False) for w in _plain_weights(steps)):
        return "torch multiplies weights of this type on this processor"
    return None


def _plain_weights(steps: Sequence[Step | GridStep]) -> Iterator[Tensor]:
    weights = (dense.weight for step in steps if isinstance(step, words.Product) for dense in step.weights)
    return (weight for weight in weights if isinstance(weight, Tensor))


def _parts(value: object) -> Iterator[Tensor | PackedWeight]:
    if isinstance(value, (Tensor, PackedWeight)):
        yield value
    elif isinstance(value, PackedKernel):
        yield value.matrix or value.operand.values
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _parts(item)


class _Compiled(NamedTuple):
    program: object
    key: tuple[object, ...]  # the layouts of `tensors`, the instruction set and the inputs' widths
    tensors: list[Tensor]
    storages: list[weakref.ref[torch.UntypedStorage]]  # held only during a call, so that `.to()` frees them
    freed: list[object]  # those that are gone
    grids: list[Grid | None]  # by space
    cache_heads: set[tuple[int, int]]
    result_space: int
    result_width: int


class NativeProgram:
    """Steps, of which none is a `Call` or drops out, and the name of the buffer that they are run for.

    It reads their tensors where they lie, and follows one that has moved. Packed weights must be the steps'
    own, and so never move. Any number of Python threads may call it at once. Steps that do not fit each other
    are refused at the first call, which gives their widths.
    """

    def __init__(self, steps: Sequence[Step | GridStep], result: str) -> None:
        if (native := extension()) is None:
            raise RuntimeError("a native program needs vitfast's extension, which does not load")
        self._native, self._steps, self._result = native, tuple(steps), result
        with without_subclass_functions():
            require(not (obstacle := _obstacle(steps)), f"these steps cannot run natively: {obstacle}")
            self._types = self._tensor_types()
        written = {name for step in steps for name in step.outs}
        read = dict.fromkeys([*(name for step in steps for name in words.reads(step)), result])
        self._inputs = [name for name in read if name not in written]
        require(self._inputs, "a program must have an input")
        self._has_grids = any(isinstance(step, GridStep) for step in steps)
        self._compiled: _Compiled | None = None

    def __call__(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """The result, (rows, width). Raises `StaleProgram` if a tensor's type or shape has changed."""
        try:
            inputs = [batch.inputs[name] for name in self._inputs]
        except KeyError as error:
            raise ValueError(f"the batch has no input {error}") from None
        _, sequences, offsets, mask, bias, chosen, chosen_offsets, stored, _ = batch
        keys, values, length = stored or (None, None, 0)
        for tensor in (*inputs, offsets, mask, bias, chosen, chosen_offsets, keys, values):
            if tensor is not None and not (tensor.is_cpu and tensor.dim()):
                raise ValueError(f"a batch has tensors on the CPU, not {tensor.shape} on {tensor.device}")
        shapes = [tensor.shape for tensor in inputs]
        compiled, _held = self._current([shape[-1] if len(shape) > 1 else 0 for shape in shapes])

        grids: Sequence[tuple[int, int]] = ()
        tokens = shapes[0][0]
        rows = len(chosen) if chosen is not None and compiled.result_space == CHOSEN else tokens
        if self._has_grids:
            tokens, grids = self._grid_sizes(compiled, batch)
            if compiled.result_space != CHOSEN:
                rows = sequences * operator.mul(*grids[compiled.result_space])
        if stored is not None:
            _check_cache(stored, sequences, compiled.cache_heads)
        out = _library.empty((rows, compiled.result_width), inputs[0], dtype)
        cache = keys, values, 0 if keys is None else keys.shape[3], length
        arguments = [  # `Arguments` in csrc/cpu/engine/checks.h
            *(len(inputs), *inputs, sequences, tokens, offsets, mask, bias, chosen, chosen_offsets),
            *(*cache, len(grids), *sum(grids, ()), out),
        ]
        self._native.run_program(compiled.program, arguments, torch.get_num_threads())
        return out

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The size of the result's grid, for pictures of this size."""
        grids = dict.fromkeys(self._inputs, Grid())
        for step in self._steps:
            grids |= dict.fromkeys(step.outs, grid_after(step, grids[words.reads(step)[0]]))
        return grids[self._result].size((height, width))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a NativeProgram cannot be copied or pickled; make another from its steps")

    def _current(self, widths: list[int]) -> tuple[_Compiled, list[torch.UntypedStorage | None]]:
        """A program that reads each tensor where it now lies, and the storages that own that memory."""
        if (compiled := self._compiled) is not None:
            held = list(map(operator.call, compiled.storages))
            key = digest_of_layouts(compiled.tensors), self._machine(), widths
            if key == compiled.key and not compiled.freed:
                return compiled, held
        with without_subclass_functions():
            return self._compile(widths)

    def _compile(self, widths: list[int]) -> tuple[_Compiled, list[torch.UntypedStorage | None]]:
        tensors, aliases = [], []

        def borrow(tensor: Tensor) -> Tensor:
            """An alias stays where it is, whatever another thread does to the tensor."""
            tensors.append(tensor)
            aliases.append(alias := tensor.detach())
            if not alias.is_cpu or signature(alias) is None:
                raise StaleProgram("a weight is no longer plain memory on the CPU")
            if self._types.get(id(tensor), (alias.dtype, alias.shape)) != (alias.dtype, alias.shape):
                raise StaleProgram("a weight's dtype or shape has changed")
            return alias

        assembly = Assembly(self._steps, self._result, dict(zip(self._inputs, widths, strict=True)), borrow)
        held, freed = [alias.untyped_storage() for alias in aliases], list[object]()
        storages = [weakref.ref(storage, freed.append) for storage in held]
        self._compiled = compiled = _Compiled(
            self._native.Program(assembly.fields()),
            (digest_of_layouts(aliases), self._machine(), widths),
            *(tensors, storages, freed, assembly.grids, assembly.cache_heads),
            *(assembly.result.space, assembly.result.width),
        )
        return compiled, [*held]

    def _machine(self) -> tuple[str, int]:
        return self._native.instruction_set(), self._native.features()

    def _tensor_types(self) -> dict[int, tuple[torch.dtype, torch.Size]]:
        return {
            id(part): (part.dtype, part.shape) for part in _parts(self._steps) if isinstance(part, Tensor)
        }

    def _grid_sizes(self, compiled: _Compiled, batch: Batch) -> tuple[int, list[tuple[int, int]]]:
        """The number of tokens, and the height and width of each space. A region is a grid of one token."""
        require(batch.offsets is None, "the grids of a batch have one size, and so no offsets")
        own = batch.grid or (1, 1)
        sizes = [(1, 1) if grid is None else grid.size(own) for grid in compiled.grids]
        require(min(map(min, sizes)) > 0, f"a grid of {own} is too small for the program's windows")
        return batch.sequences * own[0] * own[1], sizes


def _check_cache(stored: words.Stored, sequences: int, heads: set[tuple[int, int]]) -> None:
    shape = stored.keys.shape
    fits = len(shape) == 5 and shape == getattr(stored.values, "shape", None) and shape[1] == sequences
    require(
        fits and heads <= {(shape[2], shape[4])},
        "the cache must be float32 (slots, sequences, heads, capacity, head width)",
    )
