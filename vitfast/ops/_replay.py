"""Launches Triton kernels directly, by replaying what an op's first call of a signature did.

Working out a launch takes Triton and our launchers many times as long as making it, and the outcome depends
only on the signature. So the first call is recorded: its buffers, and each compiled kernel with its
arguments. Later calls allocate the same buffers and launch the same kernels, with new addresses.

A function that is replayed must allocate with `_library.empty`, launch with `Gpu.launch`, and do any other
work through `step`. One that launches on a copy which torch has made is simply run in full each time.

This is the only module that uses Triton's private launch. Tests compare the bytes that the driver receives.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitfast.ops._backends import extension
from vitfast.ops._torch_state import current_gpu, current_stream, empty_on_gpu, float32_precision

CHECKED_TRITONS = ("3.6", "3.8")  # others keep the ordinary launch

Function = Callable[..., Any]
Step = Callable[[list[Any], int], None]  # takes the slots and the stream, and appends what it makes


class _Recording:
    """The steps of one call. They name tensors by *slot*: the call's arguments, then each tensor made."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.slots, self.steps = list(arguments), list[Step]()
        self.complete = True

    def slot_of(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        return self._first(lambda other: other is tensor)

    def form_of(self, argument: Any) -> Any:
        """A kernel's argument with `[slot]` for each tensor. A kernel reads only a tensor's address."""
        if isinstance(argument, Tensor):
            address = argument.data_ptr()
            return [self._first(lambda other: isinstance(other, Tensor) and other.data_ptr() == address)]
        return tuple(map(self.form_of, argument)) if isinstance(argument, tuple) else argument

    def _first(self, matches: Callable[[Any], bool]) -> int | None:
        slot = next((slot for slot, other in enumerate(self.slots) if matches(other)), None)
        self.complete &= slot is not None
        return slot


class _ThisThread(threading.local):
    recording: _Recording | None = None


_this_thread = _ThisThread()


def is_recording() -> bool:
    return _this_thread.recording is not None


def note_buffer(buffer: Tensor) -> None:
    if (recording := _this_thread.recording) is not None:
        layout = tuple(buffer.shape), buffer.stride(), buffer.dtype
        recording.slots.append(buffer)
        recording.steps.append(lambda slots, stream: slots.append(empty_on_gpu(*layout)))


def note_launch(compiled: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    """`compiled` is what Triton's ordinary launch of these arguments returned."""
    if (recording := _this_thread.recording) is None:
        return
    if compiled is None:  # one of Triton's hooks skipped the launch
        recording.complete = False
        return
    run, with_addresses = compiled.run, extension().with_addresses  # type: ignore[union-attr]
    form = recording.form_of((compiled.function, compiled.packed_metadata, None, None, None, *arguments))

    def launch(slots: list[Any], stream: int, loaded: Any = compiled) -> None:  # Triton unloads what is freed
        run(programs, 1, 1, stream, *with_addresses(form, slots))

    recording.steps.append(launch)


def step(function: Function, *tensors: Tensor | None) -> Any:
    """`function(*tensors)`, which a replay calls again. It may return a tensor, always of one layout."""
    if (recording := _this_thread.recording) is None:
        return function(*tensors)
    places = [recording.slot_of(tensor) for tensor in tensors]
    recording.slots.append(result := _recorded(None, function, tensors))
    recording.steps.append(
        lambda slots, stream: slots.append(function(*[None if i is None else slots[i] for i in places]))
    )
    return result


def replayed(function: Function) -> Function:
    """`function`, for GPU tensors of one signature. It returns a tensor, or a tuple of tensors and None."""
    if not _launches_directly():
        return function
    replay: Function | None = None

    def record(*arguments: Any) -> Any:
        nonlocal replay
        recording = _Recording(arguments)
        outputs = _recorded(recording, function, arguments)
        places = (
            recording.slot_of(outputs) if isinstance(outputs, Tensor) else [*map(recording.slot_of, outputs)]
        )
        like = next(argument for argument in arguments if isinstance(argument, Tensor))
        replay = _replay(recording.steps, places, like, record) if recording.complete else function
        return outputs

    return lambda *arguments: (replay or record)(*arguments)


def _replay(steps: list[Step], outputs: Any, like: Tensor, record_again: Function) -> Function:
    device = like.get_device()
    precision = like.dtype == torch.float32 and float32_precision()  # which no signature shows

    def replay(*arguments: Any) -> Any:
        if precision and precision != float32_precision():
            return record_again(*arguments)
        if current_gpu() != device:
            with torch.cuda.device(device):
                return replay(*arguments)
        slots, stream = list(arguments), current_stream(device)
        for run in steps:
            run(slots, stream)
        if type(outputs) is int:
            return slots[outputs]
        return tuple([None if slot is None else slots[slot] for slot in outputs])

    return replay


def _recorded(recording: _Recording | None, function: Function, arguments: Sequence[Any]) -> Any:
    outer, _this_thread.recording = _this_thread.recording, recording
    try:
        return function(*arguments)
    finally:
        _this_thread.recording = outer


@functools.cache
def _launches_directly() -> bool:
    import triton

    checked = ".".join(triton.__version__.split(".")[:2]) in CHECKED_TRITONS
    return checked and torch.version.hip is None and extension() is not None
