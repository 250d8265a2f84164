"""Which example comes when, and with which random numbers. Both follow from the seed and the position alone,
so a resumed run, or one with other ranks or workers, sees the same data with nothing stored or replayed."""

import hashlib
import itertools
import random
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch


class Examples(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def shuffled(length: int, seed: int, start: int) -> Iterator[tuple[int, int]]:
    """(index, position) from position `start` on, through one new permutation after another."""
    first_epoch, skip = divmod(start, length)
    positions = itertools.count(start)
    for epoch in itertools.count(first_epoch):
        order = torch.randperm(length, generator=torch.Generator().manual_seed(derive_seed(seed, epoch)))
        yield from zip(map(int, order.numpy()[skip:]), positions, strict=False)
        skip = 0


class Seeded(torch.utils.data.Dataset):
    """Indexed by (index, position). Seeds the host's generators from the position, then reads the example."""

    def __init__(self, data: Examples, seed: int) -> None:
        self.data, self.seed = data, seed

    def __getitem__(self, key: tuple[int, int]) -> object:
        index, position = key
        seed_host(derive_seed(self.seed, "example", position))
        return self.data[index]
