"""Measuring this machine: peak memory, and the rates that put a floor under any kernel's time."""

import ctypes
import functools
import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from vitfast._bench.measure import finished, seconds
from vitfast.ops._backends import extension


def with_peak_memory(work: Callable[[], Any], device: str) -> tuple[Any, int]:
    """The result, and the most bytes held above the start. On the CPU that is resident memory, so it counts
    the kernels' own scratch."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return finished(work, device), torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _high_water_mark()
    return work(), _high_water_mark() - before


def _high_water_mark() -> int:
    return 1024 * int(_proc_field("/proc/self/status", "VmHWM").split()[0])


def _proc_field(path: str, name: str) -> str:
    match = re.search(rf"^{name}\s*:\s*(.*)$", Path(path).read_text(), re.MULTILINE)
    return match[1] if match else "unknown"


@functools.cache
def gemm_rate(device: str, dtype: torch.dtype) -> float:
    """FLOP/s of torch's best large product. A processor with no bf16 instructions does best in float32."""
    if device == "cpu" and dtype != torch.float32 and not extension().instruction_set().endswith("bf16"):
        return gemm_rate(device, torch.float32)
    size = 8192 if device == "cuda" else 1536
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    products = [lambda: a @ b]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    return 2 * size**3 / min(seconds(product, device) for product in products for _ in range(6))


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
