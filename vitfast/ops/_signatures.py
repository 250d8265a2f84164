"""Caches that are keyed by a call's arguments, so that checks and choices are not made again at each call.

A *signature* is all there is to know of a call but its tensors' values and addresses: their shapes, strides,
dtypes, devices, alignment and need of gradients, and the other arguments. A *variant* leaves out what changes
with the number of tokens: of a size it holds only whether it is 1, and of a stride or an integer only
whether it is 0, 1 or a multiple of 16.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from vitfast.ops._forcing import forced_by_block
from vitfast.ops._torch_state import is_eager, may_autocast

try:
    from vitfast._C import signature, variant
except ImportError:  # the references serve, and `choose` says why

    def signature(*values: object) -> bytes | None:
        return None

    variant = signature


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_ENTRIES = 256  # in each cache
_clearers: list[Callable[[], None]] = []


def per_signature(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep the result for each signature, and each state of autograd, autocast and `vitfast.backend`.

    The result must hold on to no tensor. A tracer, a mode or a subclass always gets a new one.
    """
    results: dict[bytes | None, Result] = {}
    on_forget(results.clear)

    @functools.wraps(function)
    def find(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if keywords or not is_eager():
            return function(*arguments, **keywords)
        key = signature(
            forced_by_block(), torch.is_grad_enabled(), may_autocast() and _autocast(), *arguments
        )
        if (result := results.get(key)) is None:
            result = function(*arguments, **keywords)
            if len(results) >= MOST_ENTRIES:
                results.clear()
            if key is not None:
                results[key] = result
        return result

    return find


def remembered(function: Callable[..., Result]) -> Callable[..., Result]:
    """`functools.cache`, until `forget`."""
    cached = functools.cache(function)
    on_forget(cached.cache_clear)
    return cached


def on_forget(clear: Callable[[], None]) -> None:
    _clearers.append(clear)


def forget() -> None:
    """Empty every cache, after a change that no key shows, such as a new launch table."""
    for clear in _clearers:
        clear()


def _autocast() -> tuple[torch.dtype | bool, ...]:
    """Tensors on other devices have no kernels, and the references ask autocast for themselves."""
    on_cpu, on_gpu = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return on_cpu and torch.get_autocast_dtype("cpu"), on_gpu and torch.get_autocast_dtype("cuda")
