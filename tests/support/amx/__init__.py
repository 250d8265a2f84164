"""AMX on a processor that lacks it. emulator.cpp runs the extension's own tile instructions."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.targets import Target
from vitfast import _C

IS_NEEDED = "avx2" in _C.instruction_sets() and "amx" not in _C.instruction_sets() and not _C.amx_problem()


class Counts(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("configurations", "releases", "loads", "stores", "products", "is_broken")
    )

    def clear(self):
        ctypes.memset(ctypes.byref(self), 0, ctypes.sizeof(self))


@functools.cache
def _library():
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = [
        "-std=c++20",
        "-O2",
        "-ftree-vectorize",
        "-mavx2",
        "-mfma",
        "-ffp-contract=off",
        "-shared",
        "-fPIC",
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = [*compiler, *flags, Path(__file__).with_name("emulator.cpp"), "-o", f"{folder}/amx.so"]
        subprocess.run(command, env=os.environ | {"LD_PRELOAD": ""}, check=True)
        library = ctypes.CDLL(f"{folder}/amx.so")
    library.start.restype = ctypes.POINTER(Counts)
    return library


@contextmanager
def emulated():
    """Inside, the extension takes the processor to have AMX. Yields the counts of its instructions."""
    previous, counts = _C.instruction_set(), _library().start().contents
    try:
        counts.clear()
        _C.examine_processor(has_amx=True, is_permitted=True)
        assert _C.instruction_set() == "amx", _C.amx_problem()
        counts.clear()
        yield counts
    finally:
        _C.examine_processor()
        _C.use_instruction_set(previous)
        _library().stop()


class Emulated(Target):
    @contextmanager
    def active(self):
        with emulated(), super().active():
            yield


# Where the processor has AMX, CPU_TARGETS has it.
TARGETS = [pytest.param(Emulated("native", "cpu", "amx"), id="native-amx-emulated")] if IS_NEEDED else []
