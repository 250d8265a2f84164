"""Keys and values that outlive a call, for decoding."""

from collections.abc import Callable

import torch
from torch import Tensor

from vitfast.nn._adapter import Block
from vitfast.ops import Stored

# (layer, k, v) -> (k, v), each (B,H,N,D): puts a layer's earlier keys and values before its new ones.
Cache = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]

_CALLS_OF_ROOM = 8  # how far ahead the buffer grows when it is full


class KeyValueCache:
    """Each call writes its tokens after the first `stored`. The caller then says how many of them stay.

    Args:
        is_continued: whether later calls go on from it. Their gradients may need what this one writes.
    """

    def __init__(self, layers: int, is_continued: bool = True) -> None:
        self.layers, self.stored, self.is_continued = layers, 0, is_continued
        self._buffer: Tensor | None = None  # (keys and values, layers, B, H, capacity, D)
        self._recorded: dict[int, tuple[Tensor, Tensor]] = {}  # instead, while autograd keeps each step's

    def __call__(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        stored, end = self.stored, self.stored + k.shape[2]
        if torch.is_grad_enabled():
            if stored:
                past_k, past_v = self._recorded[layer]
                k, v = torch.cat([past_k[:, :, :stored], k], 2), torch.cat([past_v[:, :, :stored], v], 2)
            self._recorded[layer] = k, v
            return k, v
        batch, heads, count, width = k.shape
        keys, values = self._room_for(batch, heads, count, width, k)[:, layer, :, :, :end]
        keys[:, :, stored:], values[:, :, stored:] = k, v
        return keys, values

    def written(self, count: int) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, after a call of `count` tokens."""
        if self._recorded or self._buffer is None:
            return list(self._recorded.values())
        return list(zip(*self._buffer[..., : self.stored + count, :], strict=True))

    def room_for_native(self, block: Block, batch: int, count: int) -> Stored:
        """For `count` more tokens of each sequence, in layers like `block`."""
        features = len(block.qkv[-1].get_parameter("weight")) * len(block.qkv) // 3
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        keys, values = self._room_for(batch, features // block.head_width, count, block.head_width, like)
        return Stored(keys, values, self.stored)

    def _room_for(self, batch: int, heads: int, count: int, width: int, like: Tensor) -> Tensor:
        old, stored = self._buffer, self.stored
        if old is None or old.shape[4] < stored + count:
            capacity = stored + count * (_CALLS_OF_ROOM if stored else 1)
            self._buffer = like.new_empty(2, self.layers, batch, heads, capacity, width)
            if old is not None:
                self._buffer[..., :stored, :] = old[..., :stored, :]
        return self._buffer  # type: ignore[return-value]
