"""The mock GPU from inside its process: its counters, and the bytes that the driver receives."""

import ctypes
import re
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton


class _LaunchConfig(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_uint * 7), ("stream", ctypes.c_void_p))


_OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(_LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


class _State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("launches", "triton_launches", "waits")),
        ("on_triton_launch", _OnLaunch),
        ("read_back", ctypes.c_void_p),
        ("read_back_bytes", ctypes.c_size_t),
    )


_library = ctypes.CDLL(None)
state = _State.in_dll(_library, "mock")

torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
torch.cuda.init()


@contextmanager
def dry():
    """Copies and fills on this thread are counted, but not made."""
    _library.mock_set_dry(True)
    try:
        yield
    finally:
        _library.mock_set_dry(False)
        state.read_back_bytes = 0


def read_back(values):
    """While `dry`, a copy to the host of this tensor's size gets its values. The caller keeps it alive."""
    state.read_back, state.read_back_bytes = values.data_ptr(), values.nbytes


class Launch(NamedTuple):
    kernel: str
    function: int
    sizes: tuple[int, ...]  # of the grid, of a block, and of shared memory
    gpu: int
    stream: int | None
    parameters: list[bytes]


@contextmanager
def noting_launches():
    """Gives a list that grows by what the driver receives for each launch of a Triton kernel."""
    launches = []

    def note(config, function, parameters):
        name, widths = _loaded[function]
        values = [ctypes.string_at(parameters[i], width) for i, width in enumerate(widths)]
        sizes, stream = tuple(config[0].sizes), config[0].stream
        launches.append(Launch(name, function, sizes, torch.cuda.current_device(), stream, values))

    state.on_triton_launch = callback = _OnLaunch(note)  # noqa: F841 (it must outlive the block)
    try:
        yield launches
    finally:
        state.on_triton_launch = _OnLaunch()


_loaded = {}


def _note_parameters(module, function, name, files, _):
    with open(files[f"{name}.ptx"]) as ptx:
        bits = re.findall(rf"\.param \.[a-z](\d+) .*{name}_param_\d+", ptx.read())
    _loaded[function] = name, [int(count) // 8 for count in bits]


triton.knobs.runtime.kernel_load_end_hook.add(_note_parameters)
