"""Registers kernels with torch's dispatcher, which is what lets compile, export and autograd see them."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("vitfast", "FRAGMENT")


def define(schema: str, allocate: Callable[..., Any], launch: Callable[..., None]) -> Callable[..., Any]:
    """An op whose outputs come from `allocate(*args)` and are filled by `launch(outputs, *args)`.

    Kernels never allocate their results, so `allocate` is also the op's fake implementation.
    """

    def run(*args: Any) -> Any:
        outputs = allocate(*args)
        launch(outputs, *args)
        return outputs

    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vitfast::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.vitfast, name).default


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """`save` and `backward` are autograd's `setup_context` and `backward`."""

    def first_order(ctx: Any, *grads: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "vitfast's kernels have no second derivative: for create_graph=True, "
                'run the forward pass inside `with vitfast.backend("reference")`'
            )
        return backward(ctx, *grads)

    torch.library.register_autograd(op, first_order, setup_context=save, lib=_LIBRARY)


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
