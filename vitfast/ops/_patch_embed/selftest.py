"""Patch embedding's cases for `vitfast selftest`."""

from collections.abc import Iterator

import torch

from vitfast.ops._accuracy import Case, case
from vitfast.ops._patch_embed.api import patch_embed


def cases(device: torch.device) -> Iterator[Case]:
    addends = {"bias": (192,), "cls_token": (1, 1, 192), "pos_embed": (1, 25, 192)}
    yield from case(
        "16 x 16", patch_embed, device, {"images": (2, 3, 64, 96), "weight": (192, 3, 16, 16), **addends}
    )
    yield from case(
        "14 x 7, ragged", patch_embed, device, {"images": (3, 2, 45, 30), "weight": (50, 2, 14, 7)}
    )
