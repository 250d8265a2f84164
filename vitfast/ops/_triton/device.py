"""All that a Triton launch asks of the device. Tests replace `gpu_of` to compile for a GPU that is absent."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from vitfast.ops import _replay


class Gpu(NamedTuple):
    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    guard: Callable[[], AbstractContextManager[Any]]  # makes it the current device

    def launch(
        self, kernel: Any, programs: int, *arguments: Any, warps: int = 4, stages: int = 1, registers: int = 0
    ) -> None:
        """On the GPU's current stream. Grids have one dimension, because the others end at 65,535.

        A product and a sum are fused only where a kernel says `tl.fma`. Left to the compiler, `x * c - top`
        would skip the rounding that `top` had, and give another answer than the interpreter's.
        """
        if programs:
            options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers or None}
            with self.guard():
                compiled = kernel.run(
                    *arguments, grid=(programs,), warmup=False, enable_fp_fusion=False, **options
                )
            _replay.note_launch(compiled, programs, arguments)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter, which stands in for a very small H100
        return Gpu(90, 1, nullcontext)
    properties = torch.cuda.get_device_properties(device)
    guard = functools.partial(torch.cuda.device, device.index)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count, guard)
