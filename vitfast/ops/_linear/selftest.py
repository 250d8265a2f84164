"""The dense product's cases for `vitfast selftest`."""

import functools
from collections.abc import Iterator

import torch

from vitfast.ops._accuracy import Case, case, check_against_reference
from vitfast.ops._linear.api import linear
from vitfast.ops._linear.packed import PRECISIONS, PackedWeight


def cases(device: torch.device) -> Iterator[Case]:
    shapes = {"x": (37, 300), "weight": (100, 300), "bias": (100,), "residual": (37, 100)}
    yield from case("ragged, with GELU", linear, device, shapes, activation="gelu")
    for precision in PRECISIONS:
        weight = PackedWeight(torch.randn(200, 384, device=device), precision)
        x = torch.randn(19, 384, device=device).bfloat16().float()  # which bf16 products need not round
        check = functools.partial(check_against_reference, linear, x=x, weight=weight)
        yield f"packed, {precision or 'float32'}", check
