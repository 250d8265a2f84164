"""ResNet and ResNeXt with frozen batch norms. Activations are channels-last throughout."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitfast.nn import is_plain
from vitfast.vinvl._config import Config
from vitfast.vinvl._layers import FrozenBatchNorm2d, Layer, fold, in_dtype_of, normal

# Frozen norms cannot rescale, so a network that starts from random weights needs these to keep unit variance.
_BRANCH_GAIN, _PIXEL_SPREAD = 0.25, 64.0


def _conv(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2 * dilation, dilation, groups, bias=False)
    return normal(conv, (2 * groups / inputs / size**2) ** 0.5)


class Block(NamedTuple):
    """A bottleneck's layers, folded once for any number of calls."""

    conv1: Layer
    conv2: Layer
    conv3: Layer
    shortcut: Layer | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.finish(self.conv1(x), x if self.shortcut is None else self.shortcut(x))

    def finish(self, branch: Tensor, shortcut: Tensor) -> Tensor:
        """All that follows the first convolution. Overwrites `branch`."""
        return self.conv3(self.conv2(branch.relu_()).relu_()).add_(shortcut).relu_()


class Bottleneck(nn.Module):
    def __init__(self, cfg: Config, stage: int, inputs: int, stride: int, dilation: int) -> None:
        super().__init__()
        resnet = cfg.MODEL.RESNETS
        inner = resnet.NUM_GROUPS * resnet.WIDTH_PER_GROUP << (stage - 1)
        outputs = stage_width(cfg, stage)
        self.downsample = None
        if inputs != outputs or stride > 1:
            self.downsample = nn.Sequential(_conv(inputs, outputs, 1, stride), FrozenBatchNorm2d(outputs))
        first, second = (stride, 1) if resnet.STRIDE_IN_1X1 else (1, stride)
        self.conv1, self.bn1 = _conv(inputs, inner, 1, first), FrozenBatchNorm2d(inner)
        self.conv2 = _conv(inner, inner, 3, second, resnet.NUM_GROUPS, dilation)
        self.bn2 = FrozenBatchNorm2d(inner)
        self.conv3, self.bn3 = _conv(inner, outputs, 1), FrozenBatchNorm2d(outputs, _BRANCH_GAIN)

    def folded(self) -> Block:
        shortcut: Layer | None = self.downsample
        if is_plain(self.downsample, nn.Sequential) and len(self.downsample) == 2:
            shortcut = fold(*self.downsample)
        return Block(
            fold(self.conv1, self.bn1), fold(self.conv2, self.bn2), fold(self.conv3, self.bn3), shortcut
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.folded()(x)


class Stem(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        width = cfg.MODEL.RESNETS.STEM_OUT_CHANNELS
        spread = (_PIXEL_SPREAD if cfg.INPUT.TO_BGR255 else _PIXEL_SPREAD / 255) / cfg.INPUT.PIXEL_STD[0]
        self.conv1, self.bn1 = _conv(3, width, 7, 2), FrozenBatchNorm2d(width, 1 / spread)

    def forward(self, images: Tensor) -> Tensor:
        images = in_dtype_of(self, images).contiguous(memory_format=torch.channels_last)
        # The two commute, and there is a quarter as much to rectify after pooling.
        return F.max_pool2d(fold(self.conv1, self.bn1)(images), 3, 2, 1).relu()


def stage_width(cfg: Config, stage: int) -> int:
    """The channels that `layer{stage}` puts out. Stage 0 is the stem."""
    resnet = cfg.MODEL.RESNETS
    return resnet.RES2_OUT_CHANNELS << (stage - 1) if stage else resnet.STEM_OUT_CHANNELS


def make_stage(cfg: Config, stage: int, blocks: int, dilation: int = 1) -> nn.Sequential:
    stride = 2 if stage > 1 and dilation == 1 else 1
    first = Bottleneck(cfg, stage, stage_width(cfg, stage - 1), stride, dilation)
    rest = (Bottleneck(cfg, stage, stage_width(cfg, stage), 1, dilation) for _ in range(blocks - 1))
    return nn.Sequential(first, *rest)
