"""What `freeze` leaves on a module, and how a copy of weights is known to be current."""

import ctypes
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)

_SAMPLES = 8  # values of each tensor that are compared at every call
_version, _requires_grad = attrgetter("_version"), attrgetter("requires_grad")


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
    """Notices that tensors were moved or written to.

    A write through `.data`, as a LoRA merge makes, or by a fused optimizer, counts no version. So on a CPU
    a few values of each tensor are compared too. A GPU's weights are never copied: only addresses matter.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._addresses = list(map(Tensor.data_ptr, tensors))
        # Kept alive, or other tensors could come to these addresses.
        self._memory = [tensor.untyped_storage() for tensor in tensors]
        copied = [tensor for tensor in tensors if tensor.is_cpu and tensor.numel()]
        self._counted = [tensor for tensor in copied if not tensor.is_inference()]
        self._samples = list(map(_samples_of, copied))
        self._contents = self._read()

    def stands(self) -> bool:
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses and self._read() == self._contents

    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(map(_requires_grad, self._tensors))

    def _read(self) -> tuple[list[int], bytes]:
        samples = np.concatenate(self._samples).tobytes() if self._samples else b""
        return list(map(_version, self._counted)), samples


def _samples_of(tensor: Tensor) -> np.ndarray:
    """A view of some values' bits. `Tensor.numpy` would forbid the storage ever to be resized."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_byte * (extent * tensor.element_size())).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), f"u{tensor.element_size()}")[:: extent // _SAMPLES + 1]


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
