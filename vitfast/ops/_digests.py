"""Numbers that change when tables or tensors do. A model's watch asks for them at every call."""

import ctypes
import hashlib
from typing import Any

from torch import Tensor

try:
    from vitfast._C import digest_of_entries, digest_of_layouts, digest_of_values, digest_of_versions
except ImportError:  # the references serve, and `choose` says why

    def digest_of_entries(tables: list[dict[Any, Any]]) -> int:
        """Of each key's and value's identity, which says something only while the objects live."""
        return hash(tuple((*map(id, table), *map(id, table.values())) for table in tables))

    def digest_of_versions(tables: list[dict[Any, Any]]) -> int:
        """Quicker, where Python keeps versions. But it may also change when the entries have not."""
        return digest_of_entries(tables)

    def digest_of_layouts(tensors: list[Tensor]) -> int:
        return hash(tuple((t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors))

    def digest_of_values(tensor: Tensor) -> int:
        """Of all the bytes from a CPU tensor's first element to its last."""
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        values = ctypes.string_at(tensor.data_ptr(), tensor.numel() and (last + 1) * tensor.itemsize)
        return int.from_bytes(hashlib.sha256(values).digest()[:8])
