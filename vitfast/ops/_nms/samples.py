"""Random boxes, for the self-test and the benchmarks."""

import torch
from torch import Tensor


def clustered_boxes(count: int, objects: int = 40, jitter: float = 0.2) -> Tensor:
    """Proposals in an 800 x 800 image: each is one of a few objects, with its corners moved a little."""
    sides = 30 + 270 * torch.rand(objects, 2)
    corner = (800 - sides) * torch.rand(objects, 2)
    owner = torch.randint(objects, (count,))
    shifts = jitter * sides[owner].repeat(1, 2) * torch.randn(count, 4)
    return torch.cat([corner, corner + sides], dim=1)[owner] + shifts


def scattered_boxes(count: int) -> Tensor:
    """Small boxes in a field that grows with their number, so that each meets about one other."""
    corner = 40 * count**0.5 * torch.rand(count, 2)
    return torch.cat([corner, corner + 10 + 20 * torch.rand(count, 2)], dim=1)
