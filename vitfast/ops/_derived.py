"""Tensors made from a frozen model's weights: cast, packed or joined."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from vitfast.ops._torch_state import may_read_values


class Derived:
    """An entry is made again when its sources are moved or written to, and is never copied or pickled."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, Any, Any]] = {}

    def get(self, key: Hashable, sources: Sequence[Tensor], make: Callable[[], Any]) -> Any:
        stamp = [(source.data_ptr(), source.is_inference() or source._version) for source in sources]
        entry = self._entries.get(key)
        if entry is None or entry[0] != stamp:
            # Holding the sources' memory keeps other weights from appearing at the same address.
            entry = stamp, make(), [source.detach() for source in sources]
            if may_read_values(sources[0]):  # what a CUDA graph captures has not been computed yet
                self._entries[key] = entry
        return entry[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Derived, ()
