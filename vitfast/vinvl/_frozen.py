"""The one choice of how a part of the detector runs: natively, or on torch. `explain` prints it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vitfast import ops
from vitfast.nn import Frozen, Refusal, Watch, WeightWatch, container_refusal
from vitfast.vinvl._lowering import MapProgram, refusal_of

Program = Callable[..., Tensor]
Lower = Callable[[Sequence[nn.Module], str | None], Program]

_KERNEL_DTYPES = torch.float32, torch.bfloat16, torch.float16


class _Packed(NamedTuple):
    watch: WeightWatch
    precision: str
    program: Program | None  # none for weights that are not finite, which torch multiplies by zeros too


class Run:
    """Modules that follow one another, and the program that stands in for them unless there is a refusal."""

    def __init__(
        self, modules: dict[str, nn.Module], refusal: Refusal | None, lower: Lower = MapProgram.of
    ) -> None:
        self.names, self.modules = list(modules), list(modules.values())
        self._refusal, self._lower = refusal, lower
        self._parameters = [parameter for module in self.modules for parameter in module.parameters()]
        self._buffers = [buffer for module in self.modules for buffer in module.buffers()]
        self._packed: _Packed | None = None

    def route(self, frozen: Frozen, *inputs: Tensor) -> _Packed | str:
        """The current program, or why torch must run the modules."""
        if self._refusal:
            return self._refusal.reason
        with ops.without_subclass_functions():
            like = self._parameters[0]
            if not all(tensor.is_cpu for tensor in (*self._parameters, *self._buffers)):
                self._packed = None
                return "the model is not on the CPU"
            if ops.needs_grad(*inputs, *self._parameters, *self._buffers):
                return "a gradient is needed"
            if not ops.has_kernel("linear", like):
                return "the native back end is off"
            if like.dtype not in _KERNEL_DTYPES and frozen.precision is None:
                return f"no kernel takes {like.dtype}"
            if not all(map(_is_readable, inputs)):
                return "the input is no plain batch of float32, bfloat16 or float16"
            precision = frozen.precision_for(like) or (
                "bfloat16" if like.dtype == torch.bfloat16 else "float32"
            )
        packed = self._packed
        if packed is None or packed.precision != precision or not packed.watch.stands():
            packed = self._packed = None  # first, or the old copies and the new would be in memory at once
            packed = self._packed = self._pack(precision)
        return packed if packed.program else "a weight is not finite"

    def _pack(self, precision: str) -> _Packed:
        watch = WeightWatch(tensors := [*self._parameters, *self._buffers])
        with torch.no_grad(), torch.autocast("cpu", enabled=False), ops.without_subclass_functions():
            if not torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors]).isfinite().all():
                return _Packed(watch, precision, None)
            narrow = None if precision == "float32" else precision
            return _Packed(watch, precision, self._lower(self.modules, narrow))

    def result(self, frozen: Frozen, *inputs: Tensor) -> Tensor | None:
        """The program's, which is float32. None if torch must run the modules."""
        if isinstance(route := self.route(frozen, *inputs), str):
            if self._refusal and _is_readable(inputs[0]):
                ops.announce_fallback(f"the detector's {self.names[0]} runs on torch, because {route}")
            return None
        assert route.program is not None
        return route.program(*inputs)

    def as_torch_gives(self, result: Tensor) -> Tensor:
        return result.to(ops.autocast_to(result) or self._parameters[0].dtype)

    def explain(self, frozen: Frozen) -> Iterator[str]:
        name = self.names[0] + (f" to {self.names[-1]}" if self.names[1:] else "")
        if isinstance(route := self.route(frozen), str):
            yield f"{name}: torch's convolutions, because {route}"
            return
        yield f"{name}: a native program, in {route.precision}"
        if (compared := route.watch.compared - len(self._buffers)) > 0:  # a norm's are few, and always are
            yield (
                f"weights: each call is slowed by comparing {compared} of them whole, because a view, "
                "a state_dict, an array or another process shares their memory"
            )


def _is_readable(x: object) -> bool:
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype in _KERNEL_DTYPES
        and x.dim() in (2, 4)
        and x.numel() > 0
        and ops.signature(x) is not None
    )


class _Plan(NamedTuple):
    """What the gate saw of a part. It holds only the part's children, so that it is freed with the part."""

    key: tuple[Hashable, ...]
    watch: Watch
    runs: list[Run]


class Part(nn.Module):
    """A module that, once it is frozen, runs its children as programs."""

    _frozen: Frozen  # left by `freeze`

    def _runs(self) -> list[Run]:
        raise NotImplementedError

    def _settings(self) -> tuple[Hashable, ...]:
        """What `_runs` reads of the part itself."""
        return ()

    def _frozen_runs(self) -> list[Run]:
        """None at all if the part is not frozen, or if torch must see the call."""
        if "_frozen" not in vars(self) or ops.interception():
            return []
        prepared, key = self._frozen.prepared, (*self._modules.items(), *self._settings())
        plan = prepared.get("plan")
        if plan is None or plan.key != key or not plan.watch.stands():
            plan = prepared["plan"] = _Plan(key, Watch(self._modules.values()), self._runs())
        return plan.runs

    def _native(self, *inputs: Tensor) -> Tensor | None:
        """The result of a part that has one run, unless torch must compute it."""
        runs = self._frozen_runs()
        return runs[0].result(self._frozen, *inputs) if runs else None

    def _narrowed(self, x: Tensor) -> AbstractContextManager[object]:
        """In which torch runs what was frozen in bfloat16, as on a GPU."""
        is_narrow = "_frozen" in vars(self) and self._frozen.precision == "bfloat16"
        return torch.autocast(x.device.type, torch.bfloat16) if is_narrow else nullcontext()

    def _freeze(self) -> None:
        for run in self._frozen_runs():
            run.route(self._frozen)

    def _explain(self) -> list[str]:
        lines = [line for run in self._frozen_runs() for line in run.explain(self._frozen)]
        return lines or [f"torch's convolutions, because {ops.interception() or 'the model is not frozen'}"]


def in_order(container: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Refusal | None]]:
    """What a container calls, looking through each plain `nn.Sequential`, and why it must be called."""
    for name, module in container._modules.items():
        assert module is not None
        if not isinstance(module, nn.Sequential):
            yield prefix + name, module, refusal_of(module)
        elif refusal := container_refusal(module, {"": nn.Sequential}):
            yield prefix + name, module, refusal
        else:
            yield from in_order(module, f"{prefix}{name}.")
