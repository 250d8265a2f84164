"""What torch is doing around a call: compiling, tracing, transforming, or running a mode.

torch has no public way to ask most of this, so its private names are used here and nowhere else.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._device import DeviceContext


def _private(name: str, otherwise: object) -> Callable[..., Any]:
    return getattr(torch._C, name, lambda *_: otherwise)


# Without one of these, calls are taken to be watched, and go through the registered ops: slower, but right.
_dispatch_modes = _private("_len_torch_dispatch_stack", 1)
_has_function_mode = _private("_is_torch_function_mode_enabled", True)
_function_modes = _private("_len_torch_function_stack", 0)
_function_mode_at = _private("_get_function_stack_at", None)
_in_func_transform = _private("_are_functorch_transforms_active", False)
_is_jit_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
_running_node = _private("_current_autograd_node", None)
_precision_of = getattr(torch._C, "_get_fp32_precision_getter", None)
has_storage = _private("_has_storage", False)
may_autocast = _private("_is_any_autocast_enabled", True)
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def _allocator(device: str) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`torch.empty_strided` on the current device of a type. Compiled code's own takes a third as long."""
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device}", None)
    return quick or (
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    )


empty_on_cpu, empty_on_gpu = _allocator("cpu"), _allocator("cuda")
current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)


def float32_precision() -> str:
    """How a GPU's products read float32: "tf32" if torch's setting allows it."""
    if _precision_of is None or is_dynamo_compiling():
        return torch.backends.cuda.matmul.fp32_precision
    return _precision_of("cuda", "matmul")


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_eager() -> bool:
    """Whether nothing but the caller would see an op. It is `not (transform() or watcher())`, in a hurry."""
    return not (
        is_compiling()
        or _dispatch_modes()
        or _in_func_transform()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
        or (_has_function_mode() and not _only_sets_the_device())
    )


@torch.compiler.assume_constant_result
def transform() -> str | None:
    """Names what is active that can only follow torch's own ops, so that the reference must serve."""
    if _in_func_transform():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if "torch.onnx" in sys.modules and not is_eager() and torch.onnx.is_in_onnx_export():
        return "ONNX export is tracing"
    return "torch.jit.trace is tracing" if _is_jit_tracing() else None


def watcher() -> str | None:
    """Names what is active that must see each op, and to which a registered op is one like any other."""
    if is_compiling():
        return "torch.export is tracing" if torch.compiler.is_exporting() else "torch.compile is tracing"
    if _dispatch_modes():
        return "a dispatch mode is active"
    if _has_function_mode() and not _only_sets_the_device():
        return "a function mode is active"
    return None


def _only_sets_the_device() -> bool:
    """`with torch.device(...)` and `torch.set_default_device` are a mode that changes no computation."""
    return _function_modes() == 1 and type(_function_mode_at(0)) is DeviceContext


def computes_its_own_way(tensor: Tensor) -> bool:
    """True for a subclass such as DTensor or a quantized tensor, which knows torch's ops and no others."""
    if is_compiling() or isinstance(tensor, (FakeTensor, FunctionalTensor)):
        return False
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def may_read_values(tensor: Tensor) -> bool:
    """Whether shapes and branches may depend on the values of `tensor`.

    They may not while compiling, tracing, transforming or capturing a CUDA graph, or if it has no values.
    """
    if is_compiling() or tensor.is_meta or isinstance(tensor, (FakeTensor, FunctionalTensor)):
        return False
    if not is_eager():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

        if _in_func_transform() or _is_jit_tracing() or get_proxy_mode() or torch._guards.active_fake_mode():
            return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


class StorageUsers:
    """Counts who shares each tensor's storage, among whom may be its Python object. It keeps none alive."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._references = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        self._addresses = [reference.cdata for reference in self._references]

    def __call__(self) -> list[int]:
        return list(map(torch._C._storage_Use_Count, self._addresses))


def owns_memory(tensor: Tensor) -> bool:
    """Whether torch's allocator made the storage, so that no array, buffer or file lies beneath it."""
    with without_subclass_functions():
        if tensor.untyped_storage().resizable():
            return True
        try:  # `numpy()` ends resizing for good, but torch copies on write only what it allocated
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            return False
        tensor.data_ptr()  # with the clone gone, this ends copy-on-write and moves nothing
    return True


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return getattr(torch.autograd, "_get_sequence_nr", int)()


def running_node_number() -> int | None:
    """The number of the node whose backward pass is running on this thread, if any is."""
    node = _running_node()
    return None if node is None else node._sequence_nr()


def has_saved_tensor_hooks() -> bool:
    """True inside the function of a checkpoint."""
    top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top_hooks is not None and top_hooks(False) is not None


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """A registered op runs below autograd, which records nothing there whatever the grad mode."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
    ):
        yield
