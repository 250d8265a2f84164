"""The routes to a kernel: straight, through an autograd Function, or as an op registered with torch.

Eager calls take the first two. The registered op is for torch.compile, torch.export and modes.
"""

import functools
import importlib
import os
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vitfast.ops._backends import announce_fallback, choose
from vitfast.ops._checks import needs_grad
from vitfast.ops._forcing import requested
from vitfast.ops._signatures import MOST_ENTRIES, on_forget, per_signature, signature, variant
from vitfast.ops._torch_state import (
    autograd_restored,
    current_gpu,
    current_stream,
    empty_on_cpu,
    empty_on_gpu,
    float32_precision,
    is_eager,
    transform,
)
from vitfast.ops._verification import Trial, on_card

_LIBRARY = torch.library.Library("vitfast", "FRAGMENT")

# An op's schema is what gives these their types, and autograd's context takes any attribute.
Argument = Any
Outputs = Any
Context = Any
Function = Callable[..., Outputs]


class Op:
    """A kernel whose outputs come from `allocate(*args)` and are filled by `launch(outputs, *args)`.

    Kernels never allocate their results, so `allocate` is also the registered op's fake implementation.

    Args:
        allocate_results: as `allocate`, with None for the outputs that only a backward pass would read.
        trial: how its GPU kernels are checked at their first use.
    """

    def __init__(
        self,
        schema: str,
        allocate: Function,
        launch: Function,
        allocate_results: Function | None = None,
        *,
        trial: Trial | None = None,
    ) -> None:
        self._allocate, self._allocate_results, self._launch = allocate, allocate_results or allocate, launch
        self._name, self._trial = schema.partition("(")[0].strip("_"), trial
        self._node: type[torch.autograd.Function] | None = None
        self._route = per_signature(self.route)
        self._passed: set[Hashable] = set()  # the variants of calls whose kernels are trusted
        on_forget(self._passed.clear)
        name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        _LIBRARY.impl(name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"vitfast::{name}", allocate, lib=_LIBRARY)
        self.registered = getattr(torch.ops.vitfast, name).default

    def __call__(self, *args: Argument) -> Outputs:
        return (self._route(*args) if is_eager() else self.registered)(*args)

    def route(self, *inputs: Argument) -> Function:
        """The quickest way to run the op on calls of one signature. Its tensors come from `inputs`."""
        if not is_eager() or signature(*inputs) is None:
            return self.registered
        if self._node is None or not needs_grad(*(value for value in inputs if isinstance(value, Tensor))):
            return functools.partial(self.run, saves=False)
        # Function's own `apply` only adds what torch.func needs, at a cost, and no transform comes this way.
        return super(torch.autograd.Function, self._node).apply  # type: ignore[misc,no-any-return]

    def run(self, *args: Argument, saves: bool = True) -> Outputs:
        """The kernel, at once: no autograd, no tracer and no argument check. It `saves` for backward."""
        outputs = (self._allocate if saves else self._allocate_results)(*args)
        if self._trial is None or not _is_for_gpu(args) or self._verdict(args, saves) is not False:
            self._launch(outputs, *args)
        else:
            with torch.no_grad(), torch.autocast(_device_of(args).type, enabled=False):
                self._trial.stand_in(outputs, *args)
        return outputs

    def is_trusted(self, *args: Argument) -> bool | None:
        """The first-use check's verdict on the kernel that such a call needs. None within a capture."""
        return self._verdict(args, True)

    def _verdict(self, args: tuple[Argument, ...], saves: bool) -> bool | None:
        assert self._trial
        key = variant(*args), self._trial.fixed_sizes(*args), saves, float32_precision()
        if key in self._passed or requested():
            return True
        is_checked = _is_for_gpu(args) and os.environ.get("VITFAST_VERIFY") != "0"
        if is_checked and not (verdict := self._check(self._trial, args, saves)):
            return verdict
        if len(self._passed) >= MOST_ENTRIES:
            self._passed.clear()
        if key[0] is not None:
            self._passed.add(key)
        return True

    def _check(self, trial: Trial, args: tuple[Argument, ...], saves: bool) -> bool | None:
        allocate, device = self._allocate if saves else self._allocate_results, _device_of(args)
        name = self._name if allocate is self._allocate else f"{self._name} for inference"

        def run(*args: Argument) -> Outputs:
            self._launch(outputs := allocate(*args), *args)
            return outputs

        if fault := (card := on_card(device)).fault_of(name, trial, run, args, device):
            announce_fallback(
                f"a variant of {self._name} failed its check on {card}, so the reference serves: {fault}"
            )
        return None if fault is None else not fault


def _is_for_gpu(args: tuple[Argument, ...]) -> bool:
    """An op that has a Triton kernel takes its back end first. Triton's interpreter runs it on the CPU."""
    if type(args[0]) is str and args[0] != "native":
        return args[0] == "triton"
    for arg in args:
        if isinstance(arg, Tensor):
            return arg.is_cuda
    return False


def _device_of(args: tuple[Argument, ...]) -> torch.device:
    return next(arg.device for arg in args if isinstance(arg, Tensor))


def on_backend(launch: Function, backend: str) -> Function:
    """`launch`, whatever back end a call names."""
    return lambda outputs, _, *args: launch(outputs, backend, *args)


def differentiate(op: Op, name: str, save: Function, backward: Function, by_reference: Function) -> None:
    """Give `op` its gradients. `save` and `backward` are autograd's `setup_context` and `backward`.

    Args:
        name: the op's, in KERNELS.
        by_reference: `backward` in torch's own ops, which can be differentiated again.
    """

    def gradients(ctx: Context, *grads: Tensor | None) -> Outputs:
        if torch.is_grad_enabled() or (not is_eager() and transform()):
            if (given := next((grad for grad in grads if grad is not None), None)) is not None:
                choose(name, given, transform() or "no kernel has a second derivative")
            return by_reference(ctx, *grads)
        return backward(ctx, *grads)

    def forward(ctx: Context, *inputs: Argument) -> Outputs:
        save(ctx, inputs, outputs := op.run(*inputs))
        return outputs

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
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
    shape: tuple[int, ...],
    like: Tensor,
    dtype: torch.dtype | None = None,
    order: tuple[int, ...] | None = None,
) -> Tensor:
    """Every buffer that a kernel writes comes from here. `order` lists dimensions from the outermost."""
    dtype = dtype or like.dtype
    if type(like) is Tensor:
        is_current = like.is_cuda and like.get_device() == current_gpu()
        if is_current or like.is_cpu:
            strides = (shape[1] or 1, 1) if len(shape) == 2 and not order else _strides(shape, order)
            return (empty_on_gpu if is_current else empty_on_cpu)((*shape,), strides, dtype)
    if order is None:
        return like.new_empty(shape, dtype=dtype)
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


@functools.lru_cache(MOST_ENTRIES)
def _strides(shape: tuple[int, ...], order: tuple[int, ...] | None) -> tuple[int, ...]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def run_on_device(tensor: Tensor, kernel: Function, *args: Argument) -> Outputs:
    """Run a kernel of the extension on torch's CPU threads, or on the current stream of `tensor`'s GPU."""
    if not tensor.is_cuda:
        return kernel(*args, torch.get_num_threads())
    from vitfast._C import Stream

    # Freed on return. torch hands the memory out again only to later work on the same stream.
    workspace = []

    def allocate(size: int) -> int:
        workspace.append(empty((size,), tensor, torch.uint8))
        return workspace[-1].data_ptr()

    with torch.cuda.device(device := tensor.get_device()):
        return kernel(*args, Stream(device, current_stream(device), allocate))


@functools.cache
def kernels(package: str, backend: str) -> ModuleType:
    """An op's `native`, `triton` or `stand_in` module, imported at first use, as it may be unavailable."""
    return importlib.import_module(f"{package}.{backend}")
