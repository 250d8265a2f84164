"""Knows whether weights still have the values from which a copy was packed.

torch counts no version for a write through `.data`, NumPy or a fused optimizer. But any write needs the
parameter itself, which is a *touch*, or other access to its memory, which is an *alias*. A weight with
neither is unchanged, and that is cheap to know. Any other is compared whole, by a digest.
"""

import contextlib
import copy
import itertools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from vitfast import ops

_PROPERTIES = "shape dtype device layout ndim requires_grad grad is_cpu is_cuda is_meta is_nested nbytes"
_ONLY_READ = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_floating_point, Tensor.__hash__),
    *(Tensor.__len__, Tensor.element_size, Tensor.is_contiguous, Tensor.get_device),
    *(F.linear, F.conv2d, F.embedding),
}
_version = attrgetter("_version")

# By the id of a watched parameter. Not in the parameter's own `__dict__`, which is pickled.
_watches: dict[int, weakref.WeakSet["WeightWatch"]] = {}
_changing_class = threading.RLock()


class WatchedParameter(nn.Parameter):
    """The class of a parameter for as long as it is watched. Its copies and pickles are plain parameters."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        try:
            # Another subclass has its own way, but by default takes no call that names this one too.
            if others := [kind for kind in types if kind is not cls and kind is not Tensor]:
                return others[0].__torch_function__(function, others, args, kwargs or {})  # type: ignore[attr-defined]
            with ops.without_subclass_functions():
                result = function(*args, **(kwargs or {}))
            if function is Tensor.detach and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
                return cls(result, False)  # type: ignore[arg-type]  # `nn.Parameter(p)` insists on p's class
            return result
        finally:  # afterwards, or a comparison on another thread could come between the note and the write
            if not torch.compiler.is_compiling() and (function not in _ONLY_READ or "out" in (kwargs or ())):
                for argument in tree_leaves((args, kwargs)):
                    for watch in list(_watches.get(id(argument), ())):
                        watch.touches += 1

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        memo[id(self)] = nn.Parameter(self.data.clone(), self.requires_grad)
        vars(memo[id(self)]).update(copy.deepcopy(vars(self), memo))
        return memo[id(self)]


ops.register_plain_parameter(WatchedParameter)


class WeightWatch:
    """Notices any write to some CPU tensors, and any move of one. Make it before reading their values."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.touches = 0
        self._tensors = list({id(tensor): tensor for tensor in tensors}.values())
        with _changing_class:
            for tensor in self._tensors:
                if type(tensor) in (nn.Parameter, WatchedParameter):
                    _watches.setdefault(id(tensor), weakref.WeakSet()).add(self)
                    tensor.__class__ = WatchedParameter
        weakref.finalize(self, _release, self._tensors).atexit = False

        with ops.without_subclass_functions():
            self._layouts: int | None = ops.digest_of_layouts(self._tensors)
            self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
            foreign = [tensor for tensor in self._tensors if not ops.owns_memory(tensor)]
            files = _privately_mapped_files(foreign)
            self._files = set(filter(None, files))
            self._borrowed = {id(tensor) for tensor, file in zip(foreign, files, strict=True) if not file}
            self._users = ops.StorageUsers(self._tensors)
            self._known = self._signs(), self._aliased()
            self._digests = {id(tensor): ops.digest_of_values(tensor) for tensor in self._tensors}

    def stands(self) -> bool:
        """Once it is False, it stays so."""
        with ops.without_subclass_functions():
            if ops.digest_of_layouts(self._tensors) != self._layouts:
                return False
            signs, (known_signs, aliased) = self._signs(), self._known
            if suspects := aliased if signs == known_signs else self._tensors:
                aliased = self._aliased()  # first: an alias that goes during the comparison may have written
                if any(ops.digest_of_values(tensor) != self._digests[id(tensor)] for tensor in suspects):
                    self._layouts = None
                    return False
                self._known = signs, aliased
        return True

    @property
    def compared(self) -> int:
        """How many of the tensors have an alias, so that each check reads them whole."""
        return len(self._known[1])

    def _signs(self) -> tuple[object, ...]:
        """What changes when a tensor is touched, or gains or loses an alias."""
        versions, changes = list(map(_version, self._counted)), list(map(_last_change, self._files))
        return self.touches, versions, self._users(), changes

    def _aliased(self) -> list[Tensor]:
        """Those whose memory can be written with no touch."""
        neighbours = Counter(tensor.untyped_storage().data_ptr() for tensor in self._tensors)
        lone = torch.empty(1, device="cpu")
        unheld, (alone,) = _holders(lone), ops.StorageUsers([lone])()

        def is_aliased(tensor: Tensor, users: int) -> bool:
            is_open = type(tensor) is not WatchedParameter or id(tensor) in self._borrowed
            if is_open or _holders(tensor) > unheld:
                return True
            storage = tensor.untyped_storage()
            return storage.is_shared() or users != alone - 1 + neighbours[storage.data_ptr()]

        return list(itertools.compress(self._tensors, map(is_aliased, self._tensors, self._users())))


def _release(tensors: list[Tensor]) -> None:
    with _changing_class:
        for tensor in tensors:
            if type(tensor) is WatchedParameter and not list(_watches.get(id(tensor), ())):
                tensor.__class__ = nn.Parameter  # type: ignore[assignment]
                _watches.pop(id(tensor), None)


def _holders(tensor: Tensor) -> int:
    """A storage's Python object can write too, and counts as one user however many hold it."""
    return sys.getrefcount(tensor.untyped_storage())


def _privately_mapped_files(tensors: list[Tensor]) -> list[str | None]:
    """The file that each tensor was mapped from, as by transformers, if no other process shares its pages."""
    regions = []
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines() if tensors else ():
        span, permissions, _, _, inode, *path = line.split(maxsplit=5)
        if permissions.endswith("p") and inode != "0":
            regions.append((range(*(int(end, 16) for end in span.split("-"))), path[0]))
    addresses = [tensor.data_ptr() for tensor in tensors]
    return [next((path for span, path in regions if address in span), None) for address in addresses]


def _last_change(file: str) -> int | None:
    """A write to a file shows through its private mappings."""
    with contextlib.suppress(OSError):
        return os.stat(file).st_ctime_ns
    return None
