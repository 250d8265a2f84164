"""Compiles the ops' real Triton launches for a GPU that need not be there, and reads the machine code.

Launches take CPU tensors, and are compiled but never run, so results hold garbage.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import vitfast
from tests.support.interpreter import triton_takes_cpu_tensors
from vitfast.ops._triton import device

SHARED_MEMORY = {80: 166912, 90: 232448, 100: 232448}  # the most that a program may have, in bytes


@dataclass(frozen=True)
class Kernel:
    name: str
    warps: int
    shared_memory: int
    registers: int
    spilled_bytes: int
    code: str

    def count(self, instruction):
        """How many instructions start with a match of this pattern."""
        return len(re.findall(rf"\*/\s+(?:@\S+ )?(?:{instruction})", self.code))

    def makers(self, instruction):
        """The names of the instructions that last wrote the register which each such instruction reads."""
        last, found = {}, set()
        for name, target, source in re.findall(r"\*/\s+([A-Z][\w.]*) (R\d+), -?(R\d+)?", self.code):
            if name == instruction:
                found.add(last.get(source))
            last[target] = name
        return found

    def __repr__(self):
        return f"{self.name}({self.registers} registers, {self.shared_memory} bytes shared)"


class Driver:
    """Enough of a driver for Triton to compile a launch. It notes each distinct kernel that is launched."""

    def __init__(self, architecture):
        self.target, self.launched = GPUTarget("cuda", architecture, 32), {}
        self.utils = SimpleNamespace(
            load_binary=lambda name, binary, shared, device: (None, binary, 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[architecture]},
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return f"sm_{self.target.arch}"  # Triton keeps a cache for each device

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, binary, *arguments):
            triton.runtime.driver.active.launched[metadata.hash] = metadata, binary

        return launch


@contextmanager
def _absent_gpu(architecture):
    driver, gpu = Driver(architecture), device.Gpu(architecture, 132)
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(device, "gpu_of", return_value=gpu),
        triton_takes_cpu_tensors(),
        vitfast.backend("triton"),
    ):
        yield driver


def compile_launches(architecture, function, *arguments):
    """The distinct kernels that `function(*arguments)` launches, in order."""
    with _absent_gpu(architecture) as driver:
        function(*arguments)
    return [_read(metadata, binary) for metadata, binary in driver.launched.values()]


class Launch(NamedTuple):
    name: str
    variant: str  # Triton compiles a kernel once for each of these


@contextmanager
def noting_launches():
    """Gives a list that grows by each launch on an H100. Nothing is compiled, so this is quick."""
    launches = []

    def note_and_skip(key, fn, **_):
        launches.append(Launch(fn.name, key))
        return True

    with _absent_gpu(90) as driver, triton.knobs.runtime.scope():
        driver.get_current_device = lambda: "a device whose cache stays empty"
        triton.knobs.runtime.jit_cache_hook = note_and_skip
        yield launches


def _read(metadata, binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", listing).groups()
    return Kernel(metadata.name, metadata.num_warps, metadata.shared, int(registers), int(stack), listing)
