"""Whether the code that a class would run is still its author's."""

import inspect
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.nn import functional as F

_DECORATORS_FROM = ("torch", "transformers", "kernels", "contextlib")
_REPLACED_BY_KERNELS = (
    "linear conv2d embedding layer_norm rms_norm gelu silu relu dropout softmax scaled_dot_product_attention"
)


class Source(NamedTuple):
    """What was found under each name, in a class or a module, on the way from `forward`."""

    holders: tuple[Any, ...]
    names: tuple[str, ...]
    values: list[Any]
    methods: tuple[str, ...]  # those that an instance could hide
    is_original: bool

    def stands(self) -> bool:
        return list(map(getattr, self.holders, self.names)) == self.values


_sources: dict[type, Source] = {}


def source_of(kind: type) -> Source:
    if (source := _sources.get(kind)) is None or not source.stands():
        packages = {*_DECORATORS_FROM, *(base.__module__.partition(".")[0] for base in kind.__mro__)}
        places: list[tuple[Any, str]] = [(F, name) for name in _REPLACED_BY_KERNELS.split()]
        places += dict.fromkeys([(kind, "__call__"), *_reached(kind, kind, "forward", set())])
        values = [getattr(*place) for place in places]
        is_original = all(is_from(packages, value) for value in values) and _is_own_forward(kind)
        methods = tuple(name for holder, name in places if holder is kind)
        holders, names = zip(*places, strict=True)
        source = _sources[kind] = Source(holders, names, values, methods, is_original)
    return source


def is_from(packages: Any, function: Any) -> bool:
    """By where each wrapper was written, which `functools.wraps` does not change as it does the name."""
    while function is not None:
        home = function.__globals__["__name__"] if isinstance(function, FunctionType) else None
        if (home or getattr(function, "__module__", None) or "").partition(".")[0] not in packages:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def _is_own_forward(kind: Any) -> bool:
    """And not one that was borrowed from another class of the same package."""
    author = next(base for base in kind.__mro__ if "forward" in vars(base))
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return author is nn.Module or getattr(code, "co_qualname", None) == f"{author.__qualname__}.forward"


def _reached(kind: type, holder: Any, name: str, seen: set[str]) -> Iterator[tuple[Any, str]]:
    """The methods of `kind`, and the functions of its file, that a function names."""
    yield holder, name
    function, home = inspect.unwrap(getattr(holder, name)), inspect.getmodule(kind)
    if not isinstance(function, FunctionType) or function.__globals__ is not getattr(home, "__dict__", None):
        return
    names: Mapping[str, Any] = function.__globals__
    for used in sorted(set(function.__code__.co_names) - seen):
        seen.add(used)
        if isinstance(vars(kind).get(used), FunctionType):
            yield from _reached(kind, kind, used, seen)
        elif isinstance(names.get(used), FunctionType):
            yield from _reached(kind, home, used, seen)
