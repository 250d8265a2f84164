"""Packed masks. Element i is bit i % 32 of word i // 32; the last word is padded with zeros."""

import torch
from torch import Tensor

WORD_BITS = 32


def words_for(count: int) -> int:
    return -(-count // WORD_BITS)


def unpack(words: Tensor, offset: int, count: int) -> Tensor:
    """The `count` bools that begin at word `offset`."""
    octets = words[offset : offset + words_for(count)].view(torch.uint8)
    return (octets[:, None] & _bit_values(words.device)).flatten()[:count] != 0


def pack(bools: Tensor) -> Tensor:
    """The int32 words of a flat bool tensor."""
    padded = torch.cat([bools, bools.new_zeros(-len(bools) % WORD_BITS)]).view(-1, 8)
    return (padded * _bit_values(bools.device)).sum(dim=1, dtype=torch.uint8).view(torch.int32)


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)
