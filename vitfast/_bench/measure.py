"""Timing work, and checking first that two ways of doing it agree."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Work = Callable[[], object]

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 200


def finished(work: Work, device: str) -> object:
    result = work()
    if device == "cuda":
        torch.cuda.synchronize()
    return result


def seconds(work: Work, device: str) -> float:
    start = time.perf_counter()
    finished(work, device)
    return time.perf_counter() - start


def medians(works: Sequence[Work], device: str, budget: float) -> list[float]:
    """Each one's milliseconds. They take turns, for about `budget` seconds."""
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < budget):
        rounds.append([seconds(work, device) for work in works])
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def duration(ms: float) -> str:
    return f"{ms / 1000:.3g} s" if ms >= 999.5 else f"{ms:.3g} ms"


def assert_agree(found: object, expected: object) -> None:
    """Integers exactly; floats to their dtype's rounding, as a share of the largest value."""
    if isinstance(expected, (tuple, list)) and isinstance(found, (tuple, list)):
        for pair in zip(found, expected, strict=True):
            assert_agree(*pair)
    elif isinstance(expected, torch.Tensor) and expected.is_floating_point():
        tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
        torch.testing.assert_close(found, expected, atol=tolerance * expected.abs().max().item(), rtol=0)
    else:
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
