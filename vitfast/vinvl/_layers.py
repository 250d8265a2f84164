"""Convolutions with their frozen batch norms folded in, and what keeps box arithmetic in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitfast.nn import is_plain
from vitfast.ops import linear, needs_grad

Layer = Callable[[Tensor], Tensor]
Weighted = TypeVar("Weighted", nn.Conv2d, nn.Linear)

_MOST_CONVOLVED_WEIGHTS = 2**20  # oneDNN repacks them at each call


class WideBuffers(nn.Module):
    """Its buffers stay float32 when the model is cast to 16 bits, which cannot hold an anchor's corners."""

    def _apply(self, fn: Layer, recurse: bool = True) -> Self:
        def keep_wide(buffer: Tensor) -> Tensor:
            changed = fn(buffer)
            return buffer.to(changed.device) if changed.element_size() < 4 else changed

        return super()._apply(keep_wide, recurse)


class FrozenBatchNorm2d(WideBuffers):
    """A fixed scale and shift per channel. As in the original, the variance gets no epsilon."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, gain: float = 1.0) -> None:
        super().__init__()
        for name, value in {"weight": gain, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            self.register_buffer(name, torch.full((channels,), value))

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * self.running_var.rsqrt()
        return scale, self.bias - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.scale_and_shift()
        return torch.addcmul(shift[:, None, None], x, scale[:, None, None]).to(x.dtype)


@dataclass
class Folded:
    """A convolution and the batch norm after it, as one convolution with a bias."""

    weight: Tensor
    bias: Tensor
    conv: nn.Conv2d

    def __call__(self, x: Tensor) -> Tensor:
        conv = self.conv
        if not is_pointwise(conv):
            return F.conv2d(x, self.weight, self.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        if conv.stride != (1, 1):
            # Given the stride and few channels, oneDNN overruns a buffer in backward: oneDNN issue 6035.
            x = x[:, :, :: conv.stride[0], :: conv.stride[1]].contiguous(memory_format=torch.channels_last)
        return pointwise(x, self.weight, self.bias)


def is_pointwise(conv: nn.Conv2d) -> bool:
    return conv.kernel_size == (1, 1) and conv.groups == 1 and conv.padding == (0, 0)


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 1x1 convolution. Over channels-last cells it is a matrix product, which is the faster for stage 5."""
    # In training, each write in place to the product's permuted view would cost backward a copy.
    if weight.numel() <= _MOST_CONVOLVED_WEIGHTS or needs_grad(x, weight):
        return F.conv2d(x, weight, bias)
    return linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)


def fold(conv: nn.Module, norm: nn.Module) -> Layer:
    """Gradients flow through the folded weight. Modules that the user changed are called as they are."""
    is_known = is_plain(conv, nn.Conv2d) and is_plain(norm, FrozenBatchNorm2d)
    if not (is_known and conv.bias is None and conv.padding_mode == "zeros"):
        return lambda x: norm(conv(x))
    scale, shift = norm.scale_and_shift()
    dtype = conv.weight.dtype
    return Folded((conv.weight * scale.view(-1, 1, 1, 1)).to(dtype), shift.to(dtype), conv)


def in_dtype_of(module: nn.Module, x: Tensor) -> Tensor:
    return x.to(next((param.dtype for param in module.parameters() if param.is_floating_point()), x.dtype))


def precisely(layer: nn.Module, x: Tensor) -> Tensor:
    """A small output layer, outside autocast: its scores rank boxes, and its deltas become pixels."""
    with torch.autocast(x.device.type, enabled=False):
        return layer(in_dtype_of(layer, x)).float()


def normal(layer: Weighted, std: float) -> Weighted:
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
