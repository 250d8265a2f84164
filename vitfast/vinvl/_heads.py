"""The heads: stage 5 over each region, then its class, box and attributes."""

import functools
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from vitfast.nn import Refusal, container_refusal, is_plain
from vitfast.vinvl._config import STRIDE, Config
from vitfast.vinvl._frozen import Part, Run, in_order
from vitfast.vinvl._layers import Folded, is_pointwise, normal, pointwise, precisely
from vitfast.vinvl._lowering import RegionProgram, openers
from vitfast.vinvl._resnet import Bottleneck, make_stage, stage_width
from vitfast.vinvl._roi_align import RegionGrid

# Pooled values in a chunk of regions. On a CPU a chunk stays near the last cache; a GPU wants long products.
_CHUNK_VALUES = {"cpu": 2**23, "other": 2**27}


class RegionFeatures(Part):
    """ROIAlign, stage 5 and the mean over positions: two thirds of the detector's arithmetic as published."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.bins = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
        self.samples = cfg.MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO
        self.width = stage_width(cfg, 4)
        self.head = nn.Sequential(OrderedDict(layer4=make_stage(cfg, 4, 3, cfg.MODEL.RESNETS.RES5_DILATION)))

    def forward(self, features: Tensor, boxes: list[Tensor]) -> Tensor:
        """The map (B,C,H,W) and each image's boxes, in pixels, to float32 (all boxes, width)."""
        joined = torch.cat(boxes)
        if not len(joined):
            return joined.new_zeros(0, self.width)
        images = torch.cat([torch.full_like(own[:, 0], i, dtype=torch.int64) for i, own in enumerate(boxes)])
        cells = joined / STRIDE
        if (pooled := self._native(features, torch.cat([images[:, None], cells.float()], 1))) is not None:
            return pooled
        with self._narrowed(features):
            return self._in_chunks(features, cells, images)

    def _settings(self) -> tuple[int, int]:
        return self.bins, self.samples

    def _runs(self) -> list[Run]:
        if refusal := container_refusal(self.head, {"": nn.Sequential}):
            return [Run({"head": self.head}, refusal)]
        members = list(in_order(self.head, "head."))
        refusal = next((Refusal(f"of {name}, {why.reason}") for name, _, why in members if why), None)
        if not (refusal or (members and openers(members[0][1]))):
            refusal = Refusal("it does not open with two 1 x 1 convolutions")
        lower = functools.partial(RegionProgram, bins=self.bins, samples=self.samples)
        return [Run({name: module for name, module, _ in members} or {"head": self.head}, refusal, lower)]

    def _in_chunks(self, features: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
        grid = RegionGrid(boxes, images, features.shape[2:], self.bins, self.samples)
        stage = self._hoisted(features, grid) or (lambda regions: self.head(grid.pool(features, regions)))
        values = _CHUNK_VALUES.get(features.device.type, _CHUNK_VALUES["other"])
        chunks = -(-len(boxes) * self.bins**2 * self.width // values)
        size = -(-len(boxes) // chunks)
        starts = range(0, len(boxes), size)
        return torch.cat([stage(slice(i, i + size)).mean((2, 3), dtype=torch.float32) for i in starts])

    def _hoisted(self, features: Tensor, grid: RegionGrid) -> Callable[[slice], Tensor] | None:
        """Stage 5 with its two opening 1x1 convolutions run once on the map, not on every region.

        They commute with ROIAlign, which is linear. Their biases do not, as a bin's weights sum to less than
        1 at the map's edge. None if the user changed a module, which must then see the regions.
        """
        if not (is_plain(self.head, nn.Sequential) and is_plain(self.head[0], nn.Sequential)):
            return None
        blocks = [block.folded() for block in self.head[0] if is_plain(block, Bottleneck)]
        if len(self.head) > 1 or len(blocks) < len(self.head[0]):
            return None
        openers = [layer for layer in (blocks[0].conv1, blocks[0].shortcut) if isinstance(layer, Folded)]
        if len(openers) < 2 or not all(
            is_pointwise(x.conv) and len(set(x.conv.stride)) == 1 for x in openers
        ):
            return None
        maps = [pointwise(features, layer.weight) for layer in openers]

        def stage(regions: slice) -> Tensor:
            branch, shortcut = (
                grid.pool(projected, regions, layer.conv.stride[0]).add_(layer.bias[:, None, None])
                for layer, projected in zip(openers, maps, strict=True)
            )
            x = blocks[0].finish(branch, shortcut)
            for block in blocks[1:]:
                x = block(x)
            return x

        return stage


class BoxPredictor(nn.Module):
    def __init__(self, cfg: Config, width: int) -> None:
        super().__init__()
        classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
        self.shares_boxes = cfg.MODEL.CLS_AGNOSTIC_BBOX_REG
        self.cls_score = normal(nn.Linear(width, classes), 0.01)
        self.bbox_pred = normal(nn.Linear(width, 4 * (2 if self.shares_boxes else classes)), 0.001)

    def forward(self, features: Tensor, regress: bool = True) -> tuple[Tensor, Tensor | None]:
        """Class logits (R,C), and deltas (R,C,4), or (R,1,4) if all classes share a box."""
        logits = precisely(self.cls_score, features)
        if not regress:
            return logits, None
        deltas = precisely(self.bbox_pred, features).unflatten(1, (-1, 4))
        return logits, deltas[:, 1:] if self.shares_boxes else deltas


class AttributePredictor(nn.Module):
    def __init__(self, cfg: Config, width: int) -> None:
        super().__init__()
        head = cfg.MODEL.ROI_ATTRIBUTE_HEAD
        self.cls_embedding = nn.Embedding(cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES, head.CLS_EMD_DIM)
        nn.init.normal_(self.cls_embedding.weight, std=0.01)
        joined = width + head.CLS_EMD_DIM
        self.fc_attr = normal(nn.Linear(joined, head.ATTR_EMD_DIM), (2 / joined) ** 0.5)
        self.attr_score = normal(nn.Linear(head.ATTR_EMD_DIM, head.NUM_ATTRIBUTES), 0.01)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        hidden = precisely(self.fc_attr, torch.cat([features, self.cls_embedding(labels)], 1))
        return precisely(self.attr_score, hidden.relu())


class Head(nn.Module):
    """Holds its parts under the original's names."""

    def __init__(self, feature_extractor: RegionFeatures, predictor: nn.Module) -> None:
        super().__init__()
        self.feature_extractor, self.predictor = feature_extractor, predictor
