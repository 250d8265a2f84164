"""All that a Triton launch asks of the device. Tests replace `gpu_of` to compile for a GPU that is absent.

Triton takes several times as long to work a launch out as to make it. So only a kernel's first launch with
one kind of arguments is Triton's ordinary one. Later ones, of any size, go straight to the compiled kernel.
This is the only module that uses that private launch. Tests compare the bytes that the driver receives.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction

from vitfast.ops._backends import extension
from vitfast.ops._signatures import on_forget
from vitfast.ops._torch_state import current_gpu, current_stream

CHECKED_TRITONS = ("3.6", "3.8")  # others keep the ordinary launch

Launch = Callable[[int, int, tuple[object, ...]], None]  # takes the programs, the stream and raw arguments

# By a kernel's Python function: a letter for each parameter's role, and what it has been compiled to.
_kernels: dict[Callable[..., None], tuple[bytes, dict[Hashable, Launch]]] = {}
on_forget(_kernels.clear)


class Gpu(NamedTuple):
    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    number: int | None = None  # None for Triton's interpreter
    launch_key: Callable[..., tuple[Hashable, tuple[object, ...]]] | None = None  # for direct launches

    def launch(
        self,
        kernel: JITFunction,
        programs: int,
        *arguments: object,
        warps: int = 4,
        stages: int = 1,
        registers: int = 0,
    ) -> None:
        """On the GPU's current stream. Grids have one dimension, because the others end at 65,535."""
        if not programs:
            return
        _, _, number, launch_key = self
        if number is not None and number != current_gpu():
            with torch.cuda.device(number):
                self.launch(kernel, programs, *arguments, warps=warps, stages=stages, registers=registers)
            return
        if launch_key is None:
            _ordinary_launch(kernel, programs, arguments, warps, stages, registers)
            return
        roles, variants = _kernels.get(kernel.fn) or _kernels.setdefault(kernel.fn, (_roles(kernel), {}))
        kinds, raw = launch_key(roles, arguments)
        if (direct := variants.get(key := (kinds, warps, stages, registers))) is not None:
            direct(programs, current_stream(number), raw)
        elif compiled := _ordinary_launch(kernel, programs, arguments, warps, stages, registers):
            variants[key] = _direct_launch(compiled)


def _direct_launch(compiled: CompiledKernel) -> Launch:
    """With no hooks. In Triton 3.8, a kernel with no scratch memory also skips the launcher's Python."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    if _version() != "3.8" or run.global_scratch_size or run.profile_scratch_size or run.gsan_enabled:
        return lambda programs, stream, raw: run(
            programs, 1, 1, stream, function, metadata, *[None] * 3, *raw
        )
    launch, modes = run.launch, (run.launch_cooperative_grid, run.launch_pdl)
    fixed = function, *modes, metadata, *[None] * 5, run.arg_annotations, run.kernel_signature
    return lambda programs, stream, raw: launch(programs, 1, 1, stream, *fixed, raw)


def _version() -> str:
    return ".".join(triton.__version__.split(".")[:2])


def _ordinary_launch(
    kernel: JITFunction, programs: int, arguments: tuple[object, ...], warps: int, stages: int, registers: int
) -> CompiledKernel | None:
    """A product and a sum are fused only where a kernel says `tl.fma`.

    Left to the compiler, `x * c - top` would skip the rounding that `top` had, and give another answer than
    the interpreter's.
    """
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers or None}
    return kernel.run(*arguments, grid=(programs,), warmup=False, enable_fp_fusion=False, **options)


def _roles(kernel: JITFunction) -> bytes:
    """As csrc/bindings/signatures.cpp reads them: a constant, a length that is not compiled in, or other."""
    return b"".join(b"c" if p.is_constexpr else b"n" if p.do_not_specialize else b"s" for p in kernel.params)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter, which stands in for a very small H100
        return Gpu(90, 1)
    properties, native = torch.cuda.get_device_properties(device), extension()
    is_checked = _version() in CHECKED_TRITONS and torch.version.hip is None
    return Gpu(
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
        device.index,
        native.launch_key if native and is_checked else None,
    )
