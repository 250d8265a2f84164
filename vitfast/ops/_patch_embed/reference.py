"""Patch embedding in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional as F


def patch_embed(
    images: Tensor, weight: Tensor, bias: Tensor | None, cls_token: Tensor | None, pos_embed: Tensor | None
) -> Tensor:
    bias = None if bias is None else bias.to(weight.dtype)
    tokens = F.conv2d(images, weight, bias, stride=weight.shape[2:]).flatten(2).transpose(1, 2)
    if cls_token is not None:
        tokens = torch.cat([cls_token.expand(images.shape[0], -1, -1), tokens], dim=1)
    return tokens if pos_embed is None else tokens + pos_embed
