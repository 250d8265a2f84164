"""Attention rollout (Abnar and Zuidema, 2020): how much of the class token comes from each patch."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_DIMMEST = 0.15  # so that the whole picture can still be made out


def rollout(attentions: Sequence[Tensor]) -> Tensor:
    """(batch, patches), from each layer's (batch, heads, tokens, tokens). The residual path counts half."""
    share = torch.zeros_like(attentions[0][:, 0, :1], dtype=torch.float32)
    share[..., 0] = 1
    for weights in reversed(attentions):
        share = (share + share @ weights.float().mean(dim=1)) / 2
    return share[:, 0, 1:]


def lit(picture: Image.Image, grid: Tensor) -> Image.Image:
    """The picture, as bright at each place as the (rows, columns) of `grid` are large."""
    light = (_DIMMEST + (1 - _DIMMEST) * grid / grid.max()).cpu().numpy()
    mask = Image.fromarray(np.uint8(255 * light)).resize(picture.size, Image.Resampling.BILINEAR)
    return Image.composite(picture, Image.new("RGB", picture.size), mask)
