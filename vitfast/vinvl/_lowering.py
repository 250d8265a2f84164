"""The detector's modules as steps for the engine: which of them qualify, and what they become."""

from collections.abc import Container, Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn

from vitfast.nn import Refusal, container_refusal, is_ordinary
from vitfast.ops import NativeProgram, PackedKernel, steps
from vitfast.vinvl._layers import FrozenBatchNorm2d, is_pointwise
from vitfast.vinvl._resnet import Bottleneck, Stem

Pair = tuple[nn.Conv2d, FrozenBatchNorm2d]

INPUT = "input"

_PAIRS = {
    f"{name}{n}": kind for n in "123" for name, kind in (("conv", nn.Conv2d), ("bn", FrozenBatchNorm2d))
}
_SHORTCUT = {"downsample": nn.Sequential, "downsample.0": nn.Conv2d, "downsample.1": FrozenBatchNorm2d}


def refusal_of(module: nn.Module) -> Refusal | None:
    """Why no steps can stand in for a stem, a bottleneck or a lone convolution."""
    classes: dict[str, type]
    if isinstance(module, Stem):
        classes = {"": Stem, "conv1": nn.Conv2d, "bn1": FrozenBatchNorm2d}
    elif isinstance(module, Bottleneck):
        classes = {"": Bottleneck, **_PAIRS, **({} if module.downsample is None else _SHORTCUT)}
    else:
        classes = {"": nn.Conv2d}
    if refusal := container_refusal(module, classes):
        return refusal
    if "downsample" in classes and len(module.get_submodule("downsample")._modules) != 2:
        return Refusal("its `downsample` has more than a convolution and a norm")
    if not all(map(is_ordinary, (*module.parameters(), *module.buffers()))):
        return Refusal("a weight has arithmetic of its own")
    if not all(_is_square(part) for part in module.modules() if isinstance(part, nn.Conv2d)):
        return Refusal("a convolution is not square, or not padded by a number of zeros")
    return None


def _is_square(conv: nn.Conv2d) -> bool:
    sides = conv.weight.shape[2:], conv.stride, conv.padding, conv.dilation
    return conv.padding_mode == "zeros" and all(len(pair) == 2 and pair[0] == pair[1] for pair in sides)


def _shortcut(downsample: nn.Sequential) -> Pair:
    return cast(Pair, tuple(downsample))


def openers(block: nn.Module) -> list[Pair] | None:
    """The convolutions that read a bottleneck's input, with their norms, if both commute with ROIAlign."""
    if not isinstance(block, Bottleneck) or block.downsample is None:
        return None
    pairs = [(block.conv1, block.bn1), _shortcut(block.downsample)]
    return pairs if all(is_pointwise(conv) for conv, _ in pairs) else None


class Lowering:
    """Writes the steps of a program. A method takes the buffer that a module reads, and gives its result."""

    def __init__(self) -> None:
        self._steps: list[steps.GridStep] = []

    def program(self, result: str) -> NativeProgram:
        return NativeProgram(self._steps, result)

    def module(self, x: str, module: nn.Module, precision: str | None) -> str:
        """Of one for which there is no refusal."""
        if isinstance(module, Bottleneck):
            shortcut = x
            if module.downsample is not None:
                shortcut = self.convolution(x, *_shortcut(module.downsample), precision)
            branch = self.convolution(x, module.conv1, module.bn1, precision, relu=True)
            return self.finish(module, branch, shortcut, precision)
        if isinstance(module, Stem):
            x = self.convolution(x, module.conv1, module.bn1, precision, relu=True)
            return self._add(steps.MaxPool(self._outs(), x, size=3, stride=2, padding=1))
        assert isinstance(module, nn.Conv2d)
        return self.convolution(x, module, None, precision)

    def finish(self, block: Bottleneck, branch: str, shortcut: str, precision: str | None) -> str:
        """All of a bottleneck that follows its first ReLU."""
        branch = self.convolution(branch, block.conv2, block.bn2, precision, relu=True)
        return self.convolution(branch, block.conv3, block.bn3, precision, residual=shortcut, relu=True)

    def convolution(
        self,
        x: str,
        conv: nn.Conv2d,
        norm: FrozenBatchNorm2d | None,
        precision: str | None,
        residual: str | None = None,
        relu: bool = False,
    ) -> str:
        kernel, bias = _kernel(conv, norm, precision), _bias(conv, norm)
        window = conv.stride[0], int(conv.padding[0]), conv.dilation[0]
        return self._add(steps.Convolution(self._outs(), x, kernel, bias, *window, residual, relu))

    def projection(self, conv: nn.Conv2d, norm: FrozenBatchNorm2d, precision: str | None) -> str:
        """An opener on every cell of the map. Its stride and bias are left to `pool`."""
        return self._add(steps.Convolution(self._outs(), INPUT, _kernel(conv, norm, precision)))

    def pool(
        self, cells: str, conv: nn.Conv2d, norm: FrozenBatchNorm2d, bins: int, samples: int, relu: bool
    ) -> str:
        stride, bias = conv.stride[0], _bias(conv, norm)
        return self._add(steps.RoiAlign(self._outs(), cells, INPUT, bins, samples, stride, bias, relu))

    def mean(self, x: str) -> str:
        return self._add(steps.Mean(self._outs(), x))

    def _outs(self) -> tuple[str]:
        return (str(len(self._steps)),)

    def _add(self, step: steps.GridStep) -> str:
        self._steps.append(step)
        return step.outs[0]


def _kernel(conv: nn.Conv2d, norm: FrozenBatchNorm2d | None, precision: str | None) -> PackedKernel:
    weight = conv.weight.float()
    if norm is not None:
        weight = weight * norm.scale_and_shift()[0].view(-1, 1, 1, 1)
    return PackedKernel(weight, conv.groups, precision)


def _bias(conv: nn.Conv2d, norm: FrozenBatchNorm2d | None) -> Tensor:
    """A copy: a view of a parameter would be an alias, which makes each call compare it."""
    bias = conv.weight.new_zeros(len(conv.weight)) if conv.bias is None else conv.bias
    if norm is not None:
        scale, shift = norm.scale_and_shift()
        bias = bias * scale + shift
    return bias.to(torch.float32, copy=True)


class MapProgram:
    """From maps (B,C,H,W) to maps, which are channels-last."""

    def __init__(self, program: NativeProgram) -> None:
        self._program = program

    @classmethod
    def of(
        cls, modules: Sequence[nn.Module], precision: str | None, exact: Container[nn.Module] = ()
    ) -> Self:
        """Modules that are among `exact` stay in float32."""
        lowering, x = Lowering(), INPUT
        for module in modules:
            x = lowering.module(x, module, None if module in exact else precision)
        return cls(lowering.program(x))

    def __call__(self, maps: Tensor) -> Tensor:
        count, _, height, width = maps.shape
        batch = steps.Batch({INPUT: maps.permute(0, 2, 3, 1).flatten(0, 2)}, count, grid=(height, width))
        cells = self._program(batch, torch.float32)
        return cells.view(count, *self._program.grid(height, width), -1).permute(0, 3, 1, 2)


class RegionProgram:
    """From maps, and boxes as a `RoiAlign` step takes them, to each region's mean after stage 5.

    The two convolutions that open the stage run once on the maps, and ROIAlign pools their results.
    """

    def __init__(self, blocks: Sequence[Bottleneck], precision: str | None, bins: int, samples: int) -> None:
        stage, pooled, self._projections = Lowering(), [], {}
        for name, (conv, norm) in zip(("branch", "shortcut"), openers(blocks[0]) or (), strict=True):
            lowering = Lowering()
            self._projections[name] = MapProgram(lowering.program(lowering.projection(conv, norm, precision)))
            pooled.append(stage.pool(name, conv, norm, bins, samples, relu=name == "branch"))
        x = stage.finish(blocks[0], pooled[0], pooled[1], precision)
        for block in blocks[1:]:
            x = stage.module(x, block, precision)
        self._stage = stage.program(stage.mean(x))

    def __call__(self, maps: Tensor, boxes: Tensor) -> Tensor:
        inputs = {name: project(maps).permute(0, 2, 3, 1) for name, project in self._projections.items()}
        return self._stage(steps.Batch({INPUT: boxes, **inputs}, len(boxes)), torch.float32)
