"""Attention's cases for `vitfast selftest`."""

from collections.abc import Iterator

import torch

from vitfast.ops._accuracy import Case, case
from vitfast.ops._attention.api import attention, attention_packed


def cases(device: torch.device) -> Iterator[Case]:
    shapes = dict.fromkeys("qkv", (2, 3, 197, 64))
    yield from case("no mask", attention, device, shapes)
    keys = torch.rand(2, 1, 1, 197, device=device) < 0.5
    yield from case("key mask and dropout", attention, device, shapes, attn_mask=keys, dropout_p=0.1)

    shapes = {"q": (2, 2, 37, 40), "k": (2, 2, 70, 40), "v": (2, 2, 70, 40)}
    bias = torch.randn(2, 1, 37, 70, device=device)
    yield from case("causal with a full mask", attention, device, shapes, attn_mask=bias, is_causal=True)

    shapes = {"q": (2, 4, 150, 32), "k": (2, 2, 150, 32), "v": (2, 2, 150, 32), "bias": (1, 4, 150, 150)}
    yield from case("window, bias and grouped heads", attention, device, shapes, window=20)

    offsets = torch.tensor([0, 1, 1, 71, 200], device=device)
    yield from case("packed", attention_packed, device, dict.fromkeys("qkv", (200, 2, 64)), q_offsets=offsets)
