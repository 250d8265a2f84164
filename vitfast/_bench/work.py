"""Inputs and peers that `vitfast bench` shares with the full suites."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import conv2d


def projections(batch: int, heads: int, length: int, dtype: torch.dtype, device: str) -> list[Tensor]:
    """Q, K, V and an output gradient, laid out as a model's linear layers leave them."""
    return [
        torch.randn(batch, length, heads, 64, dtype=dtype, device=device).transpose(1, 2) for _ in range(4)
    ]


def half_hidden_in_runs(batch: int, length: int, device: str) -> Tensor:
    """Padding after the text and after the regions, as in a vision-language batch."""
    text, position = length * 128 // 178, torch.arange(length)
    share = (0.3 + 0.4 * (torch.arange(batch) + 0.5) / batch)[:, None]  # 30% to 70%, and a half on average
    visible = torch.where(
        position < text, position < share * text, position - text < (1 - share) * (length - text)
    )
    return visible[:, None, None].to(device)


def conv_cat_add(
    images: Tensor, weight: Tensor, bias: Tensor, cls_token: Tensor, pos_embed: Tensor
) -> Tensor:
    patches = conv2d(images, weight, bias, stride=weight.shape[2:]).flatten(2).transpose(1, 2)
    return torch.cat([cls_token.expand(len(images), -1, -1), patches], dim=1) + pos_embed


def with_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor
) -> tuple[Tensor, ...]:
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], upstream)
