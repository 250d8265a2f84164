"""One cheap check that what the gate saw still stands. Each comparison is a loop in C over a flat list."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from vitfast import ops
from vitfast.nn._gate import GLOBAL_HOOKS, attention_registries
from vitfast.nn._unpatched import source_of

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_TABLES = "_parameters", "_buffers", *_HOOKS, "lora_variant"


class Watch:
    """Notices a change of class, code, attribute, config, child, hook or tensor, in or under `roots`.

    Make it before the gate looks. Then a change that another thread makes meanwhile is noticed too.
    """

    def __init__(self, roots: Iterable[nn.Module | None], config: object = None) -> None:
        self._modules: list[nn.Module] = []
        self._tables: list[dict[Any, Any]] = []
        self._copies: list[dict[Any, Any]] = []  # they also keep alive what is digested by its address
        configs, seen, waiting = [config], set(), list(roots)
        while waiting:
            if not isinstance(module := waiting.pop(), nn.Module) or id(module) in seen:
                continue
            seen.add(id(module))
            self._modules.append(module)
            attributes = self._copy(vars(module))
            waiting += self._copy(attributes["_modules"]).values()
            for name in attributes.keys() & _TABLES:
                self._copy(attributes[name])
            configs.append(attributes.get("config"))
        settings = {id(config): vars(config) for config in configs if hasattr(config, "_attn_implementation")}
        for table in (*GLOBAL_HOOKS, *settings.values(), *(attention_registries() if settings else ())):
            self._copy(table)
        self._entries = ops.digest_of_entries(self._copies)
        self._versions: int | None = None

        self._classes = list(map(type, self._modules))
        sources = [source_of(kind) for kind in {nn.Module, *self._classes}]
        code = {
            (holder, name): value
            for source in sources
            for holder, name, value in zip(*source[:3], strict=True)
        }
        self._holders, self._names = zip(*code, strict=True)
        self._code = list(code.values())

    def stands(self) -> bool:
        if (versions := ops.digest_of_versions(self._tables)) != self._versions:
            if ops.digest_of_entries(self._tables) != self._entries:
                return False
            self._versions = versions
        return (
            list(map(type, self._modules)) == self._classes
            and list(map(getattr, self._holders, self._names)) == self._code
        )

    def _copy(self, table: object) -> dict[Any, Any]:
        if not isinstance(table, dict):
            return {}
        self._tables.append(table)
        self._copies.append(dict(dict.items(table)))  # in the order of its memory, which is the digest's
        return self._copies[-1]
