"""What `freeze` leaves on a module, and how a copy of weights is known to be current."""

import ctypes
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from vitfast import ops

Model = TypeVar("Model", bound=nn.Module)

_SAMPLES = 8  # values of each matrix that are compared at every call
_version = attrgetter("_version")


class Frozen:
    """A module's mark: what was asked for, and what to go back to. Copies of weights are never pickled."""

    def __init__(
        self, precision: str | None, cuda_graphs: bool, was_training: bool, trained: Sequence[str]
    ) -> None:
        self.precision, self.cuda_graphs = precision, cuda_graphs
        self.was_training, self.trained = was_training, trained
        self.prepared: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self.precision, self.cuda_graphs, self.was_training, self.trained)


class Stamp:
    """Notices that tensors were moved, and if the matrices among them were `copied`, a write to one.

    A write through `.data`, as a LoRA merge makes, or by a fused optimizer, counts no version. So a few
    values of each matrix are compared too.
    """

    def __init__(self, tensors: list[Tensor], copied: bool) -> None:
        self._tensors, self._layouts = tensors, ops.digest_of_layouts(tensors)
        sources = [
            tensor for tensor in tensors if copied and tensor.dim() == 2 and tensor.is_cpu and tensor.numel()
        ]
        # Kept alive, or other values could come to these addresses.
        self._memory = [tensor.untyped_storage() for tensor in sources]
        self._counted = [tensor for tensor in sources if not tensor.is_inference()]
        self._samples = _Samples(sources) if sources else None
        self._contents = self._read()

    def stands(self) -> bool:
        return ops.digest_of_layouts(self._tensors) == self._layouts and self._read() == self._contents

    def _read(self) -> Any:
        return self._samples and (list(map(_version, self._counted)), self._samples.read())


class _Samples:
    """Reads all in one gather, from an array that spans the tensors. What lies between is never read."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        addresses = np.concatenate([_sampled_bytes(tensor) for tensor in tensors])
        first, last = int(addresses.min()), int(addresses.max())
        span = (ctypes.c_byte * (last - first + 1)).from_address(first)
        self._span, self._places = np.frombuffer(memoryview(span), np.uint8), addresses - first

    def read(self) -> bytes:
        return self._span.take(self._places).tobytes()


def _sampled_bytes(tensor: Tensor) -> np.ndarray:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    values = np.arange(0, extent, extent // _SAMPLES + 1) * tensor.element_size()
    return tensor.data_ptr() + np.add.outer(values, np.arange(tensor.element_size())).ravel()


def precision_for(frozen: Frozen, x: Tensor) -> str | None:
    """Under bf16 autocast, the weights are kept in bf16 instead of cast at each call."""
    is_cast = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
    return frozen.precision or (
        "bfloat16" if is_cast and torch.get_autocast_dtype("cpu") == torch.bfloat16 else None
    )


def mark_frozen(model: nn.Module, precision: str | None, cuda_graphs: bool) -> None:
    for module in model.modules():
        if earlier := module.__dict__.get("_frozen"):
            before = earlier.was_training, earlier.trained
        else:
            before = (
                module.training,
                [name for name, p in module.named_parameters(recurse=False) if p.requires_grad],
            )
        module.__dict__["_frozen"] = Frozen(precision, cuda_graphs, *before)
    model.eval().requires_grad_(False)


def unfreeze(model: Model) -> Model:
    """Undo `freeze`, in place, and return the model, which stays fused.

    Packed weights and CUDA graphs are dropped. Each module goes back to the mode that it had, and each
    parameter that asked for gradients does so again.

    Args:
        model: a frozen model, or a module that holds one.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        module.__dict__.pop("_kept_plan", None)
        if frozen := module.__dict__.pop("_frozen", None):
            module.training = frozen.was_training
            for name, parameter in module.named_parameters(recurse=False):
                parameter.requires_grad_(parameter.requires_grad or name in frozen.trained)
    return model
