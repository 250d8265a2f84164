"""All that a Triton launch asks of the device. Tests replace `gpu_of` to compile for a GPU that is absent."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    guard: Callable[[], AbstractContextManager[Any]]  # makes it the current device

    def launch(self, kernel: Any, programs: int, *arguments: Any, warps: int = 4, stages: int = 1) -> None:
        """On the GPU's current stream. Grids have one dimension, because the others end at 65,535."""
        if programs:
            with self.guard():
                kernel.run(*arguments, grid=(programs,), warmup=False, num_warps=warps, num_stages=stages)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter, which stands in for a very small H100
        return Gpu(90, 1, nullcontext)
    properties = torch.cuda.get_device_properties(device)
    guard = functools.partial(torch.cuda.device, device.index)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count, guard)
