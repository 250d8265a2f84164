"""The three meanings of "overlap" that detectors were trained with, each reduced to the same two numbers."""

import functools
from typing import NamedTuple

import numpy as np

CONVENTIONS = ("torchvision", "legacy_cuda", "legacy_cpu")


class OverlapRule(NamedTuple):
    limit: float  # a box is suppressed at IoU > limit
    margin: float  # a side is x2 - x1 + margin


@functools.lru_cache(maxsize=64)
def overlap_rule(iou_threshold: float, convention: str, wide: bool = False) -> OverlapRule:
    """The limit is exact in float32, or if `wide` in float64."""
    limit = np.float64(iou_threshold) if wide else np.float32(iou_threshold)
    # torchvision compares with the unrounded threshold; the legacy operators round it first.
    rounded_up = convention == "torchvision" and float(limit) > iou_threshold
    if rounded_up or convention == "legacy_cpu":  # which suppresses at the threshold too
        limit = np.nextafter(limit, type(limit)(-1))
    return OverlapRule(float(limit), 0.0 if convention == "torchvision" else 1.0)
