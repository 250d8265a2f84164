"""Numbers that change when tables or tensors do. A model's plan asks for them at every call."""

from typing import Any

from torch import Tensor

try:
    from vitfast._C import digest_of_entries, digest_of_layouts
except ImportError:  # the references serve, and `choose` says why

    def digest_of_entries(tables: list[dict[Any, Any]]) -> int:
        """Of each key's and value's identity, which says something only while the objects live."""
        return hash(tuple((*map(id, table), *map(id, table.values())) for table in tables))

    def digest_of_layouts(tensors: list[Tensor]) -> int:
        return hash(tuple((t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors))
