"""The detector's modules as steps for the engine: which of them qualify, and what they become."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from vitfast.nn import Refusal, container_refusal, is_ordinary
from vitfast.ops import NativeProgram, PackedKernel, steps
from vitfast.vinvl._layers import FrozenBatchNorm2d, is_pointwise
from vitfast.vinvl._resnet import Bottleneck, Stem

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


def openers(block: nn.Module) -> list[tuple[nn.Conv2d, FrozenBatchNorm2d]] | None:
    """The convolutions that read a bottleneck's input, with their norms, if both commute with ROIAlign."""
    if not isinstance(block, Bottleneck) or block.downsample is None:
        return None
    pairs = [(block.conv1, block.bn1), (block.downsample[0], block.downsample[1])]
    return pairs if all(is_pointwise(conv) for conv, _ in pairs) else None


class Lowering:
    """Writes the steps of a program. A method takes the buffer that a module reads, and gives its result."""

    def __init__(self, precision: str | None) -> None:
        self._precision = precision
        self._steps: list[steps.GridStep] = []

    def program(self, result: str) -> NativeProgram:
        return NativeProgram(self._steps, result)

    def chain(self, x: str, modules: Sequence[nn.Module]) -> str:
        """Of modules for which there is no refusal."""
        for module in modules:
            if isinstance(module, Bottleneck):
                shortcut = x if module.downsample is None else self.convolution(x, *module.downsample)
                x = self.finish(module, self.convolution(x, module.conv1, module.bn1, relu=True), shortcut)
            elif isinstance(module, Stem):
                x = self._stem(x, module)
            else:
                x = self.convolution(x, module)
        return x

    def finish(self, block: Bottleneck, branch: str, shortcut: str) -> str:
        """All of a bottleneck that follows its first ReLU."""
        branch = self.convolution(branch, block.conv2, block.bn2, relu=True)
        return self.convolution(branch, block.conv3, block.bn3, residual=shortcut, relu=True)

    def convolution(
        self,
        x: str,
        conv: nn.Conv2d,
        norm: FrozenBatchNorm2d | None = None,
        residual: str | None = None,
        relu: bool = False,
    ) -> str:
        kernel, bias = _kernel(conv, norm, self._precision), _bias(conv, norm)
        return self._add(steps.Convolution(self._outs(), x, kernel, bias, *_window(conv), residual, relu))

    def projection(self, x: str, conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> str:
        """An opener on every cell of the map. Its stride and bias are left to `pool`."""
        return self._add(steps.Convolution(self._outs(), x, _kernel(conv, norm, self._precision)))

    def pool(
        self, cells: str, conv: nn.Conv2d, norm: FrozenBatchNorm2d, bins: int, samples: int, relu: bool
    ) -> str:
        stride, bias = conv.stride[0], _bias(conv, norm)
        return self._add(steps.RoiAlign(self._outs(), cells, INPUT, bins, samples, stride, bias, relu))

    def mean(self, x: str) -> str:
        return self._add(steps.Mean(self._outs(), x))

    def _stem(self, x: str, stem: Stem) -> str:
        """In float32: it is a five-hundredth of the arithmetic, and rounding pixels would not pay."""
        kernel, bias = _kernel(stem.conv1, stem.bn1, None), _bias(stem.conv1, stem.bn1)
        x = self._add(steps.Convolution(self._outs(), x, kernel, bias, *_window(stem.conv1), relu=True))
        return self._add(steps.MaxPool(self._outs(), x, size=3, stride=2, padding=1))

    def _outs(self) -> tuple[str]:
        return (str(len(self._steps)),)

    def _add(self, step: steps.GridStep) -> str:
        self._steps.append(step)
        return step.outs[0]


def _window(conv: nn.Conv2d) -> tuple[int, int, int]:
    return conv.stride[0], int(conv.padding[0]), conv.dilation[0]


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
    def of(cls, modules: Sequence[nn.Module], precision: str | None) -> Self:
        lowering = Lowering(precision)
        return cls(lowering.program(lowering.chain(INPUT, modules)))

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
        stage, pooled, self._projections = Lowering(precision), [], {}
        for name, (conv, norm) in zip(("branch", "shortcut"), openers(blocks[0]) or (), strict=True):
            lowering = Lowering(precision)
            self._projections[name] = MapProgram(lowering.program(lowering.projection(INPUT, conv, norm)))
            pooled.append(stage.pool(name, conv, norm, bins, samples, relu=name == "branch"))
        self._stage = stage.program(stage.mean(stage.chain(stage.finish(blocks[0], *pooled), blocks[1:])))

    def __call__(self, maps: Tensor, boxes: Tensor) -> Tensor:
        inputs = {name: project(maps).permute(0, 2, 3, 1) for name, project in self._projections.items()}
        return self._stage(steps.Batch({INPUT: boxes, **inputs}, len(boxes)), torch.float32)
