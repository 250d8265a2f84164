"""Measuring this machine: peak memory, and the rates that put a floor under any kernel's time."""

import contextlib
import ctypes
import functools
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from vitfast._bench.measure import finished, seconds
from vitfast.ops._backends import extension

LONGEST_WAIT = 0.5  # seconds, for other threads to fall idle


def with_peak_memory(work: Callable[[], Any], device: str) -> tuple[Any, int]:
    """The result, and the most bytes held above the start. On the CPU that is resident memory, so it counts
    the kernels' own scratch."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return finished(work, device), torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = high_water_mark()
    return work(), high_water_mark() - before


def high_water_mark() -> int:
    return 1024 * int(_proc_field("/proc/self/status", "VmHWM").split()[0])


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(_proc_field("/proc/self/status", "VmRSS").split()[0])


def _proc_field(path: str, name: str) -> str:
    match = re.search(rf"^{name}\s*:\s*(.*)$", Path(path).read_text(), re.MULTILINE)
    return match[1] if match else "unknown"


def wait_until_idle() -> None:
    """A thread pool spins for a while after its work, and would take cores from whatever is timed next."""
    deadline = time.monotonic() + LONGEST_WAIT
    while _running_threads() > 1 and time.monotonic() < deadline:
        time.sleep(5e-4)


def _running_threads() -> int:
    count = 0
    for status in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            count += status.read_text().rpartition(") ")[2].startswith("R")
    return count


def has_bf16_instructions() -> bool:
    return "bf16" in _proc_field("/proc/cpuinfo", "(?:flags|Features)")


def has_amx() -> bool:
    return "amx_bf16" in _proc_field("/proc/cpuinfo", "flags")


def is_xeon() -> bool:
    return "xeon" in _proc_field("/proc/cpuinfo", "model name").lower()


@functools.cache
def multiply_add_rate(device: str, dtype: torch.dtype) -> float | None:
    """Operations a second. On a GPU, and for AMX, the best measure at hand is torch's large product.

    It is None for int8 on a processor with no dot-product instruction, where the rate depends on the method.
    """
    if device == "cuda":
        return _product_rate(device, dtype, 8192)
    rates = _instruction_rates()
    if dtype == torch.int8:
        return None if has_amx() else rates.get("int8")
    if dtype == torch.bfloat16:  # on some processors, widening is faster than the bf16 instruction
        return max(
            rates["float32"], rates.get("bfloat16", 0), has_amx() and _product_rate(device, dtype, 2048)
        )
    return rates["float32"]


@functools.cache
def share_of_torch_product(device: str, dtype: torch.dtype) -> float | None:
    """Of the multiply-add rate, on a CPU. Where it is low, a peer that runs on torch is easy to beat."""
    if device == "cuda" or not (rate := multiply_add_rate(device, dtype)):
        return None
    return round(_product_rate(device, dtype, 1024) / rate, 2)


@functools.cache
def _instruction_rates() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("multiply_add.cpp"), Path(folder, "multiply_add")
        flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(
            [*shlex.split(os.environ.get("CXX", "c++")), *flags, source, "-o", program], check=True
        )
        threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        lines = subprocess.check_output([program], env=os.environ | threads, text=True).splitlines()
    return {name: float(rate) for name, rate in map(str.split, lines)}


def _product_rate(device: str, dtype: torch.dtype, size: int) -> float:
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(seconds(lambda: a @ b.T, device) for _ in range(6))


@functools.cache
def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written, a second."""
    source, target = torch.rand(2, 2**28 if device == "cuda" else 2**26, device=device)
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source), device) for _ in range(6))


def describe(device: str) -> dict[str, str]:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        name, family = (_proc_field("/proc/cpuinfo", field) for field in ("model name", "cpu family"))
        hardware = (
            f"{name} (family {family}), {extension().instruction_set()}, {torch.get_num_threads()} threads"
        )
    software = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return {"hardware": hardware, "software": software}
