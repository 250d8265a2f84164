"""The routes to a kernel: straight, through an autograd Function, or as an op registered with torch.

Eager calls take the first two. The registered op is for torch.compile, torch.export and modes.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vitfast.ops import _proof, _replay
from vitfast.ops._backends import choose
from vitfast.ops._checks import needs_grad
from vitfast.ops._plans import planned, signature
from vitfast.ops._torch_state import autograd_restored, empty_on_cpu, is_eager, transform

_LIBRARY = torch.library.Library("vitfast", "FRAGMENT")

Function = Callable[..., Any]


class Op:
    """A kernel whose outputs come from `allocate(*args)` and are filled by `launch(outputs, *args)`.

    Kernels never allocate their results, so `allocate` is also the registered op's fake implementation.

    Args:
        allocate_results: as `allocate`, with None for the outputs that only a backward pass would read.
        trial: how its GPU kernels prove themselves.
    """

    def __init__(
        self,
        schema: str,
        allocate: Function,
        launch: Function,
        allocate_results: Function | None = None,
        *,
        trial: _proof.Trial | None = None,
    ) -> None:
        self._allocate, self._allocate_results, self._launch = allocate, allocate_results or allocate, launch
        self._name, self._trial = schema.partition("(")[0].strip("_"), trial
        self._node: Any = None
        self._planned_route = planned(self.route)
        self._planned_run = planned(lambda *_: self._specialised(allocate))
        name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"vitfast::{name}", allocate, lib=_LIBRARY)
        self.registered = getattr(torch.ops.vitfast, name).default

    def __call__(self, *args: Any) -> Any:
        return (self._planned_route(*args) if is_eager() else self.registered)(*args)

    def route(self, *inputs: Any) -> Function:
        """The quickest way to run the op, for a plan to keep. `inputs` are what its tensors come from."""
        if not is_eager() or signature(*inputs) is None:
            return self.registered
        if self._node is None or not needs_grad(*(value for value in inputs if isinstance(value, Tensor))):
            return self._specialised(self._allocate_results)
        # Function's own `apply` only adds what torch.func needs, at a cost, and no transform comes this way.
        apply = super(torch.autograd.Function, self._node).apply  # type: ignore[misc]
        run = self._specialised(self._allocate)
        return lambda *args: apply(*args, run)

    def is_trusted(self, *args: Any) -> bool | None:
        """The verdict on the kernel that such a call needs. A CPU's need none."""
        if self._trial is None or (device := _gpu_of(args)) is None:
            return True
        run = functools.partial(self._in_full, self._allocate)
        return _proof.verdict(self._name, self._trial, run, args, device)

    def _run(self, *args: Any) -> Any:
        if _gpu_of(args):  # so that compiled models have proven kernels and direct launches too
            return self._planned_run(*args)(*args)
        return self._in_full(self._allocate, *args)

    def _in_full(self, allocate: Function, *args: Any) -> Any:
        outputs = allocate(*args)
        self._launch(outputs, *args)
        return outputs

    def _by_stand_in(self, allocate: Function, *args: Any) -> Any:
        outputs, device = allocate(*args), _gpu_of(args)
        assert self._trial and device  # noqa: PT018
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            self._trial.stand_in(outputs, *args)
        return outputs

    def _specialised(self, allocate: Function) -> Function:
        """A run for calls of one signature: the first shows what the others have to do."""
        in_full = functools.partial(self._in_full, allocate)
        again: Function | None = None

        def run(*args: Any) -> Any:
            nonlocal again
            if again is not None:
                return again(*args)
            if (trusted := self.is_trusted(*args)) is None:
                return in_full(*args)
            if not trusted:
                again = functools.partial(self._by_stand_in, allocate)
            elif _is_for_triton(args) and (device := _gpu_of(args)) and device.type == "cuda":
                again = _replay.replayed(in_full)
            else:
                outputs = in_full(*args)
                again = _on_cpu(outputs, self._launch) or in_full
                return outputs
            return again(*args)

        return run


def _is_for_triton(args: tuple[Any, ...]) -> bool:
    """An op that has a Triton kernel takes its back end first."""
    return type(args[0]) is str and args[0] == "triton"


def _gpu_of(args: tuple[Any, ...]) -> torch.device | None:
    """Where a call's GPU kernel runs, if it has one. Triton's interpreter runs them on the CPU."""
    if type(args[0]) is str and args[0] == "reference":
        return None
    tensor = next(arg for arg in args if isinstance(arg, Tensor))
    return tensor.device if tensor.is_cuda or _is_for_triton(args) else None


def on_backend(launch: Function, backend: str) -> Function:
    """`launch`, whatever back end a call names."""
    return lambda outputs, _, *args: launch(outputs, backend, *args)


def _on_cpu(outputs: Any, launch: Function) -> Function | None:
    """A run that allocates outputs like these at once, if they are on the CPU."""
    single = isinstance(outputs, Tensor)
    tensors = (outputs,) if single else outputs
    if not (tensors and tensors[0].is_cpu):
        return None
    layouts = [None if out is None else (tuple(out.shape), out.stride(), out.dtype) for out in tensors]

    def run(*args: Any) -> Any:
        made = [layout and empty_on_cpu(*layout) for layout in layouts]
        outputs = made[0] if single else tuple(made)
        launch(outputs, *args)
        return outputs

    return run


def differentiate(op: Op, name: str, save: Function, backward: Function, by_reference: Function) -> None:
    """Give `op` its gradients. `save` and `backward` are autograd's `setup_context` and `backward`.

    Args:
        name: the op's, in KERNELS.
        by_reference: `backward` in torch's own ops, which can be differentiated again.
    """

    def gradients(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled() or (not is_eager() and transform()):
            if (given := next((grad for grad in grads if grad is not None), None)) is not None:
                choose(name, given, transform() or "no kernel has a second derivative")
            return by_reference(ctx, *grads)
        return backward(ctx, *grads)

    def forward(ctx: Any, *args: Any) -> Any:
        *inputs, run = args
        outputs = run(*inputs)
        save(ctx, inputs, outputs)
        return outputs

    def backward_of_node(ctx: Any, *grads: Tensor | None) -> Any:
        return *gradients(ctx, *grads), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward_of_node)}
    op._node = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    torch.library.register_autograd(op.registered, gradients, setup_context=save, lib=_LIBRARY)


def pull_back(function: Function, inputs: Sequence[Tensor | None], grad: Tensor) -> list[Tensor | None]:
    """The gradients of `function(*inputs)`, within a backward pass. None for an input that needs none."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, because one tensor may be several of the inputs.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = [alias for alias in aliases if alias is not None and alias.requires_grad]
        out = function(*aliases)
    found = iter(
        torch.autograd.grad(out, wanted, grad.to(out.dtype), create_graph=create_graph) if wanted else ()
    )
    return [next(found) if alias is not None and alias.requires_grad else None for alias in aliases]


def write_gradients(
    grads: Sequence[Tensor | None], function: Function, inputs: Sequence[Tensor], grad: Tensor
) -> None:
    """Fill `grads` with the gradients of `function(*inputs)`, from inside an op."""
    with autograd_restored():
        leaves = [x.detach().requires_grad_(out is not None) for x, out in zip(inputs, grads, strict=True)]
        found = pull_back(function, leaves, grad)
    for out, values in zip(grads, found, strict=True):
        if out is not None and values is not None:
            out.copy_(values)


def empty(
    shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None, order: Sequence[int] | None = None
) -> Tensor:
    """Every buffer that a kernel writes comes from here. `order` lists dimensions from the outermost."""
    if order is None:
        buffer = like.new_empty(shape, dtype=dtype)
    else:
        buffer = torch.empty_permuted(shape, list(order), dtype=dtype or like.dtype, device=like.device)
    _replay.note_buffer(buffer)
    return buffer


@functools.cache
def kernels(package: str, backend: str) -> ModuleType:
    """An op's `native`, `triton` or `stand_in` module, imported at first use, as it may be unavailable."""
    return importlib.import_module(f"{package}.{backend}")
