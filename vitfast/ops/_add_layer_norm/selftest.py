"""Add + LayerNorm's cases for `vitfast selftest`."""

from collections.abc import Iterator

import torch

from vitfast.ops._accuracy import Case, case
from vitfast.ops._add_layer_norm.api import add_layer_norm


def cases(device: torch.device) -> Iterator[Case]:
    shapes = {"x": (197, 768), "residual": (197, 768), "weight": (768,), "bias": (768,), "x_bias": (768,)}
    yield from case("post-norm with dropout", add_layer_norm, device, shapes, dropout_p=0.1)
    shapes = {"x": (3, 5, 77), "residual": (3, 5, 77), "weight": (77,)}
    yield from case("pre-norm, ragged", add_layer_norm, device, shapes, prenorm=True)
    yield from case("RMSNorm", add_layer_norm, device, shapes, rms=True)
