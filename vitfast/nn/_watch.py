"""One cheap check that what the gate saw still stands. Each comparison is a loop in C over a flat list."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import nn

from vitfast.nn._gate import GLOBAL_HOOKS
from vitfast.nn._unpatched import source_of

_TABLES = ("_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Watch:
    """Notices a change of class, code, attribute, child, hook or parameter in `modules`, or in `tables`."""

    def __init__(self, modules: Sequence[nn.Module], tables: Iterable[dict[Any, Any]]) -> None:
        self._modules, self._classes = modules, list(map(type, modules))
        owned = [vars(module)[name] for module in modules for name in _TABLES]
        parameters = [module._parameters for module in modules]
        variants = [vars(module).get("lora_variant", {}) for module in modules]
        everything = [*map(vars, modules), *owned, *variants, *GLOBAL_HOOKS, *tables]
        self._empty = [table for table in (*everything, *parameters) if not table]
        self._filled = [table for table in everything if table]
        self._copies = [dict(table) for table in self._filled]
        self._slots = [table.values() for table in parameters if table]
        self._parameters = list(chain.from_iterable(self._slots))
        sources = [source_of(kind) for kind in set(self._classes)]
        code = {
            (holder, name): value
            for source in sources
            for holder, name, value in zip(*source[:3], strict=True)
        }
        self._holders, self._names = zip(*code, strict=True)
        self._code = list(code.values())

    def stands(self) -> bool:
        parameters = list(chain.from_iterable(self._slots))
        try:
            return (
                not any(self._empty)
                and len(parameters) == len(self._parameters)
                and all(map(is_, parameters, self._parameters))
                and list(map(type, self._modules)) == self._classes
                and list(map(getattr, self._holders, self._names)) == self._code
                and self._filled == self._copies
            )
        except (RuntimeError, ValueError):  # an attribute is another tensor or array, and `==` gave no bool
            return False
