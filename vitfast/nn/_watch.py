"""One cheap check that what the gate saw still stands. Each comparison is a loop in C over a flat list."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from vitfast import ops
from vitfast.nn._gate import GLOBAL_HOOKS
from vitfast.nn._unpatched import source_of

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_TABLES = "_modules", "_parameters", *_HOOKS, "lora_variant"


class Watch:
    """Notices a change of class, code, attribute, child, hook or parameter in `modules`, or in `tables`."""

    def __init__(self, modules: Sequence[nn.Module], tables: Iterable[dict[Any, Any]]) -> None:
        self._modules, self._classes = modules, list(map(type, modules))
        owned = [vars(module).get(name) for module in modules for name in _TABLES]
        everything = [*map(vars, modules), *owned, *GLOBAL_HOOKS, *tables]
        self._tables = [table for table in everything if isinstance(table, dict)]
        self._kept_alive = [dict(table) for table in self._tables if table]
        self._entries = ops.digest_of_entries(self._tables)
        sources = [source_of(kind) for kind in set(self._classes)]
        code = {
            (holder, name): value
            for source in sources
            for holder, name, value in zip(*source[:3], strict=True)
        }
        self._holders, self._names = zip(*code, strict=True)
        self._code = list(code.values())

    def stands(self) -> bool:
        return (
            ops.digest_of_entries(self._tables) == self._entries
            and list(map(type, self._modules)) == self._classes
            and list(map(getattr, self._holders, self._names)) == self._code
        )
