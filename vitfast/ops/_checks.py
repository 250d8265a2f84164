"""Argument checks. Kernels trust their pointers, so all is checked here. Errors name the argument."""

import math
import numbers
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from vitfast.ops._torch_state import has_storage, without_subclass_functions

try:
    from vitfast._C import plain_parameters
except ImportError:
    plain_parameters = set()

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def register_plain_parameter(kind: type[torch.nn.Parameter]) -> None:
    """Let kernels read this subclass as they do a Parameter, without calling its `__torch_function__`."""
    plain_parameters.add(kind)


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str] | None = None,
    dtypes: Collection[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """In `shape`, a string names a dimension that may have any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be an ordinary dense tensor, not a sparse or nested one")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but the other tensors are on {device}")
    if shape is not None and not _has_shape(value, shape):
        raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), not {tuple(value.shape)}")
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _is_freed(value):
        raise ValueError(f"{name} has had its storage freed or shrunk")


def _is_freed(tensor: Tensor) -> bool:
    """As sharded training leaves a weight between uses. torch's own ops crash on such a tensor."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) or type(tensor) in plain_parameters
    if not is_plain or not has_storage(tensor) or not tensor.numel():
        return False
    with without_subclass_functions():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.untyped_storage().nbytes() <= (tensor.storage_offset() + last) * tensor.itemsize


def _has_shape(tensor: Tensor, shape: Sequence[int | str]) -> bool:
    if tensor.dim() != len(shape):
        return False
    for size, wanted in zip(tensor.shape, shape, strict=True):
        if not isinstance(wanted, str) and size != wanted:
            return False
    return True


def check_optional(name: str, value: object, shape: Sequence[int | str], like: Tensor) -> None:
    """For a tensor that may be None, and that a kernel can read in any precision beside `like`."""
    if value is not None:
        check_tensor(name, value, shape, FLOATS if like.dtype == torch.float64 else FLOATS[:3], like.device)


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= value <= high:  # type: ignore[operator]
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")
    return float(value)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def autocast_to(tensor: Tensor) -> torch.dtype | None:
    """Autocast's dtype, if it is on and would cast a tensor like this one."""
    device = "cpu" if tensor.is_cpu else tensor.device.type  # `.device` builds an object each time
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype in FLOATS[:3]:
        return torch.get_autocast_dtype(device)
    return None


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would read `tensor`."""
    return autocast_to(tensor) or tensor.dtype


def check_operand(name: str, value: Tensor, shape: Sequence[int | str], like: Tensor | None = None) -> None:
    """For an operand of a matrix product, which after autocast must have the dtype of `like`."""
    check_tensor(name, value, shape, device=None if like is None else like.device)
    if like is not None and autocast_dtype(value) != autocast_dtype(like):
        raise TypeError(f"{name} has dtype {value.dtype}, but the other operands have {autocast_dtype(like)}")


def needs_cast(*operands: Tensor) -> bool:
    """Whether autocast might change an operand. Where it has no kernel, that is asked anew at each call."""
    return any(not (x.is_cpu or x.is_cuda) or autocast_dtype(x) != x.dtype for x in operands)


def autocast(operand: Tensor) -> Tensor:
    return operand.to(autocast_dtype(operand))
