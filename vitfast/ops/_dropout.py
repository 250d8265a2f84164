"""Counter-based dropout: whether an element is kept is a hash of the seed, its row and its column.

Every back end computes these same bits, so backward regenerates the mask instead of storing it, and a
kernel's result can be compared with the reference's exactly. Rows and columns are hashed apart and in full;
joining them costs an element only two multiplications.
"""

import functools

import torch
from torch import Tensor

FIRST, SECOND = 0x85EBCA6B, 0xC2B2AE35  # MurmurHash3's finaliser
_WORD = 0xFFFFFFFF


def draw_seed(p: float, device: torch.device) -> Tensor | None:
    """Two words from torch's generator. They stay on the device, so each CUDA graph replay draws anew."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device) if p > 0 else None


def threshold(p: float) -> int:
    """An element is kept if its hash, as an int32, is at least this."""
    return min(round(p * 2**32), _WORD) - 2**31


def keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


@functools.lru_cache
def rates(p: float) -> tuple[int, float]:
    return threshold(p), keep_scale(p)


def drop(values: Tensor, seed: Tensor, p: float, rows: Tensor, columns: Tensor | None = None) -> Tensor:
    """The reference. `rows` numbers the rows of `values`, and has its shape less the last dimension."""
    first, second = seed.long() & _WORD
    if columns is None:
        columns = torch.arange(values.shape[-1], device=values.device)
    row_keys, column_keys = _mix(_mix(rows + first) ^ second), _mix(_mix(columns + second) ^ first)
    bits = (row_keys[..., None] ^ column_keys) * FIRST & _WORD
    bits = (bits ^ bits >> 16) * SECOND & _WORD
    return torch.where((bits ^ 2**31) - 2**31 >= threshold(p), values * keep_scale(p), 0)


def _mix(bits: Tensor) -> Tensor:
    bits = bits & _WORD
    bits = (bits ^ bits >> 16) * FIRST & _WORD
    bits = (bits ^ bits >> 13) * SECOND & _WORD
    return bits ^ bits >> 16
