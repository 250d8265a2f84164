"""Which implementation of an op runs, and why."""

import functools
import importlib.util
import os
import shutil
import sysconfig
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from vitfast.ops import _torch_state, _verification
from vitfast.ops._forcing import requested
from vitfast.ops._signatures import forget, remembered

# The back end that has each op's kernel, by device type.
KERNELS = {
    "patch_embed": {"cpu": "native", "cuda": "triton"},
    "attention": {"cpu": "native", "cuda": "triton"},
    "add_layer_norm": {"cpu": "native", "cuda": "triton"},
    "linear": {"cpu": "native"},  # on a GPU, its reference is cuBLAS
    "masked_grad_merge": {"cpu": "native", "cuda": "native"},
    "mask_prune": {"cpu": "native", "cuda": "native"},
    "nms": {"cpu": "native", "cuda": "native"},
}

# Their references loop over values, so to a tracer or a transform they are registered ops on any back end.
_OPAQUE = ("mask_prune", "nms")

_announced: set[str] = set()
_given_up: set[str] = set()  # the ops whose Triton kernels are no longer chosen


class FallbackWarning(UserWarning):
    """No kernel covers a call, so the slower plain-PyTorch reference serves it."""


def choose(op: str, tensor: Tensor, obstacle: str | None = None, others: Sequence[Tensor | None] = ()) -> str:
    """The back end for a call on `tensor`.

    Args:
        obstacle: why no kernel covers the call, if the op knows of a reason.
        others: the call's other tensors.
    """
    if tensor.dtype == torch.float64:
        obstacle = "no kernel takes float64"
    elif op not in _OPAQUE:
        obstacle = obstacle or _torch_state.transform() or _foreign_subclass(tensor, *others)
    return _choose(op, tensor.device.type, obstacle, requested())


def _foreign_subclass(*tensors: Tensor | None) -> str | None:
    for tensor in tensors:
        if tensor is not None and _torch_state.computes_its_own_way(tensor):
            return f"no kernel takes a {type(tensor).__name__}"
    return None


def explain(op: str, device: str) -> tuple[str, str]:
    """The back end that an ordinary call on a type of device will use, and the reason."""
    name, reason = _decide(op, device, None, requested())
    if device == "cuda" and name != "reference" and torch.cuda.is_available():
        reason += f"; {_verification.on_card(torch.device(device)).summary(op)}"
    return name, reason


def has_kernel(op: str, tensor: Tensor) -> bool:
    """Whether an ordinary call on the device of `tensor` runs a kernel. It neither warns nor raises."""
    name = KERNELS[op].get(device := tensor.device.type)
    return name is not None and requested() in (None, name) and not _unavailable(op, name, device)


def left_to_torch(op: str, device: torch.device) -> bool:
    """Whether no call on a device gets a kernel. torch's own then beat the reference."""
    return _lacks_kernel(op, device) and not requested()


def give_up_failed_kernels() -> None:
    """From here on, leave to torch each op of which a variant has failed its check.

    A model calls this before its first layer. At any other time it would change the layout of tokens within a
    call, or the dropout mask between a checkpoint and its recomputation.
    """
    if torch.compiler.is_compiling() or _verification.failed_ops <= _given_up:
        return
    if _torch_state.running_node_number() is None:
        _given_up.update(_verification.failed_ops)
        forget()


def interception() -> str | None:
    """Why a call must stay within torch's sight: None in plain eager execution, when it need not."""
    if not _torch_state.is_eager():
        return _torch_state.transform() or _torch_state.watcher()
    return "the reference back end is forced" if requested() == "reference" else None


def extension() -> ModuleType | None:
    """The compiled extension, on the instruction set that was asked for, or None if it does not load."""
    return None if _native_problem() else importlib.import_module("vitfast._C")


@torch.compiler.assume_constant_result
def _choose(op: str, device: str, obstacle: str | None, forced: str | None) -> str:
    name, reason = _decide(op, device, obstacle, forced)
    if name == "reference" and not forced:
        announce_fallback(f"{op} runs on its slower reference: {reason}")
    return name


@torch.compiler.assume_constant_result
def _lacks_kernel(op: str, device: torch.device) -> bool:
    name, reason = _usual_choice(op, device)
    if name == "reference" and not requested():
        announce_fallback(f"{op} is left to torch's own kernels: {reason}")
    return name == "reference"


@remembered
def _usual_choice(op: str, device: torch.device) -> tuple[str, str]:
    return _decide(op, device.type, None, None)


@torch.compiler.assume_constant_result
def announce_fallback(message: str) -> None:
    """Warn, once for each message."""
    if message not in _announced:
        warnings.warn(f"vitfast: {message}", FallbackWarning, stacklevel=2)
        _announced.add(message)


def _decide(op: str, device: str, obstacle: str | None, forced: str | None) -> tuple[str, str]:
    if forced:
        if forced != "reference" and (problem := obstacle or _unavailable(op, forced, device)):
            raise RuntimeError(f"{op} cannot run on the forced {forced} back end: {problem}")
        return forced, "forced"
    if device == "meta":
        return "native", "only shapes are computed"
    if (name := KERNELS[op].get(device)) is None:
        return "reference", f"it has no kernel for {device} tensors"
    if problem := obstacle or _unavailable(op, name, device):
        return "reference", problem
    if name == "triton" and op in _given_up:
        return "reference", "one of its kernels failed its check"
    return name, f"its kernel for {device} tensors"


def _unavailable(op: str, name: str, device: str) -> str | None:
    if name == "triton" and name in KERNELS[op].values() and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if KERNELS[op].get(device) != name:
        return f"it has no {name} kernel for {device} tensors"
    if name == "triton":
        return _triton_problem()
    return _native_problem() or (_cuda_problem() if device == "cuda" else None)


@functools.cache
def _native_problem() -> str | None:
    try:
        from vitfast import _C
    except ImportError as error:
        return f"the extension is not built, or does not load ({error}); reinstall vitfast"
    if name := os.environ.get("VITFAST_CPU_ISA"):
        if name not in _C.instruction_sets():
            raise ValueError(f"VITFAST_CPU_ISA must be one of {_C.instruction_sets()} here, not {name!r}")
        _C.use_instruction_set(name)
    return None


@functools.cache
def _cuda_problem() -> str | None:
    from vitfast import _C

    if not _C.cuda_architectures:
        return "vitfast was built without CUDA; reinstall it with nvcc on PATH and VITFAST_REQUIRE_CUDA=1"
    for index in range(torch.cuda.device_count()):
        if problem := _C.cuda_driver_problem():
            return f"the driver cannot run this build ({problem}); reinstall vitfast with an older nvcc"
        major, minor = torch.cuda.get_device_capability(index)
        if not any(_runs_on(name, major, minor) for name in _C.cuda_architectures):
            return f"cuda:{index} needs vitfast reinstalled with {major}.{minor} in TORCH_CUDA_ARCH_LIST"
    return None


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """PTX (compute_90) serves every later GPU; machine code (sm_90), those of its own major version."""
    kind, _, digits = architecture.partition("_")
    built = divmod(int(digits), 10)
    return built <= (major, minor) and (kind == "compute" or built[0] == major)


@functools.cache
def _triton_problem() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    gpus = range(torch.cuda.device_count())
    if gpus and all(torch.cuda.get_device_capability(index) < (8, 0) for index in gpus):
        return "the Triton kernels need a GPU of compute capability 8.0 or later"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler at run time: install gcc, or set CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python's headers at run time: install them (python3-dev on Debian)"
    return None
