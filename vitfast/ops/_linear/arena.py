"""Memory for packed weights."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2**21


class Arena:
    """One run of memory for about `nbytes` of weights, on as many huge pages as they fill.

    A query reads each weight once, and on small pages it waits for the page tables. The memory is freed with
    the last of its tensors, each of which has a storage of its own.
    """

    def __init__(self, nbytes: int) -> None:
        self._next = self._end = 0
        if nbytes < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            return
        self._memory = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)  # untouched pages take no room
        self._next = -torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        self._end = self._next + nbytes
        with contextlib.suppress(OSError):  # a kernel that has none
            self._memory.madvise(mmap.MADV_HUGEPAGE, self._next, nbytes - nbytes % _HUGE_PAGE)

    def words(self, count: int) -> Tensor:
        """So many int32, which come from torch's allocator once the arena is full."""
        start = self._next
        if start + 4 * count > self._end:
            return torch.empty(count, dtype=torch.int32, device="cpu")
        self._next += 4 * count
        return torch.frombuffer(self._memory, dtype=torch.int32, count=count, offset=start)
