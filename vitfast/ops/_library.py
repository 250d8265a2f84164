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

from vitfast.ops._backends import choose
from vitfast.ops._checks import needs_grad
from vitfast.ops._plans import planned, signature
from vitfast.ops._torch_state import empty_on_cpu, is_eager, transform

_LIBRARY = torch.library.Library("vitfast", "FRAGMENT")

Function = Callable[..., Any]


class Op:
    """A kernel whose outputs come from `allocate(*args)` and are filled by `launch(outputs, *args)`.

    Kernels never allocate their results, so `allocate` is also the registered op's fake implementation.

    Args:
        allocate_results: as `allocate`, with None for the outputs that only a backward pass would read.
    """

    def __init__(
        self, schema: str, allocate: Function, launch: Function, allocate_results: Function | None = None
    ) -> None:
        self._allocate, self._allocate_results, self._launch = allocate, allocate_results or allocate, launch
        self._node: Any = None
        self._planned_route = planned(self.route)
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
        apply, run = self._node.apply, self._specialised(self._allocate)
        return lambda *args: apply(*args, run)

    def _run(self, *args: Any) -> Any:
        outputs = self._allocate(*args)
        self._launch(outputs, *args)
        return outputs

    def _specialised(self, allocate: Function) -> Function:
        """`_run` for calls of one signature: the first shows what the others have to do."""
        launch, again = self._launch, None

        def run(*args: Any) -> Any:
            nonlocal again
            if again is not None:
                return again(*args)
            outputs = allocate(*args)
            launch(outputs, *args)
            again = _on_cpu(outputs, launch)
            return outputs

        return run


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


def empty(
    shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None, order: Sequence[int] | None = None
) -> Tensor:
    """Every buffer that a kernel writes comes from here. `order` lists dimensions from the outermost."""
    if order is None:
        return like.new_empty(shape, dtype=dtype)
    return torch.empty_permuted(shape, list(order), dtype=dtype or like.dtype, device=like.device)


@functools.cache
def kernels(package: str, backend: str) -> ModuleType:
    """An op's `native` or `triton` module, imported at first use because either may be unavailable."""
    return importlib.import_module(f"{package}.{backend}")
