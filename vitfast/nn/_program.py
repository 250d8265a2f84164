"""Lowered stages, and what each interpreter makes of them once, for any number of tokens."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from vitfast import ops
from vitfast.nn._interpreter import Schedule
from vitfast.nn._lowering import Stage
from vitfast.ops import Norm

Made = TypeVar("Made")


class Program:
    def __init__(self, stages: list[Stage]) -> None:
        self.stages, self.result = stages, stages[-1].stream
        self.steps = [step for stage in stages for step in stage.steps]
        self.schedule = Schedule(stages)
        self.tensors = self.schedule.tensors
        self._made: tuple[int | None, dict[Hashable, Any]] = None, {}
        self._native: ops.NativeProgram | None = None

    def once(self, make: Callable[..., Made], *key: Hashable) -> Made:
        """`make(self, *key)`, which is kept until one of the tensors moves."""
        layouts, made = self._made
        if (now := ops.digest_of_layouts(self.tensors)) != layouts:
            layouts, made = self._made = now, {}
        if (make, key) not in made:
            made[make, key] = make(self, *key)
        return made[make, key]

    def native(self) -> ops.NativeProgram | str:
        """Or why there is none. It follows tensors that move, and says when it cannot."""
        native = self._native or self.once(Program._assemble)
        self._native = None if isinstance(native, str) else native
        return native

    def drop_native(self) -> None:
        self._native, self._made = None, (None, {})

    def _assemble(self) -> ops.NativeProgram | str:
        leaves = [leaf for stage in self.stages for leaf in stage.leaves]
        obstacle = f"{name_of(leaves[0])} must be called" if leaves else ops.native_obstacle(self.steps)
        return obstacle or ops.NativeProgram(self.steps, self.result)

    def fits(self, device: torch.device, dtype: torch.dtype, is_cast: bool) -> bool:
        """Whether kernels may read the tensors beside such tokens, with no checks of their own."""
        dtypes = (torch.float32, torch.bfloat16, torch.float16) if is_cast else (dtype,)
        return (
            all(ops.signature(tensor) is not None and tensor.device == device for tensor in self.tensors)
            and all(tensor.dtype in dtypes or _is_small(tensor, dtype) for tensor in self.tensors)
            and all(_has_its_width(step) for step in self.steps if type(step) is Norm)
        )


def name_of(leaf: object) -> str:
    """With its package, since LoRA's class is a `Linear` too."""
    return f"{type(leaf).__module__.partition('.')[0]}.{type(leaf).__name__}"


def _is_small(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Half-precision models may keep their norms in float32."""
    return tensor.dim() == 1 and tensor.dtype == torch.float32 and dtype != torch.float64


def _has_its_width(norm: Norm) -> bool:
    return all(x is None or x.shape == (norm.width,) for x in (norm.weight, norm.bias, norm.x_bias))
