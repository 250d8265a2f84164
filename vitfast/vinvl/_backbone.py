"""The stem and the three stages that run on whole pictures."""

import functools
import itertools
from collections import OrderedDict

from torch import Tensor, nn

from vitfast.vinvl._config import BLOCKS, Config
from vitfast.vinvl._frozen import Part, Run, in_order
from vitfast.vinvl._lowering import MapProgram
from vitfast.vinvl._resnet import Stem, make_stage


class Backbone(Part, nn.Sequential):
    """Images (B,3,H,W) to a feature map at a sixteenth of their size."""

    def forward(self, x: Tensor) -> Tensor:
        if not (runs := self._frozen_runs()):
            with self._narrowed(x):
                return nn.Sequential.forward(self, x)
        for run in runs:
            if (result := run.result(self._frozen, x)) is not None:
                x = run.as_torch_gives(result)
            else:
                with self._narrowed(x):
                    x = nn.Sequential(*run.modules).forward(x)
        return x

    def _runs(self) -> list[Run]:
        # The stem and the first block stay in float32. The stem's few channels differ so much in size that,
        # in a published ResNet-50, nine tenths of int8's error arose here.
        everything = list(in_order(self))
        lower = functools.partial(MapProgram.of, exact=[module for _, module, _ in everything[:2]])
        return [
            Run({name: module for name, module, _ in members}, refusal, lower)
            for refusal, members in itertools.groupby(everything, lambda member: member[2])
        ]


def make_backbone(cfg: Config) -> Backbone:
    parts: OrderedDict[str, nn.Module] = OrderedDict(stem=Stem(cfg))
    for stage, blocks in enumerate(BLOCKS[cfg.MODEL.BACKBONE.CONV_BODY], 1):
        parts[f"layer{stage}"] = make_stage(cfg, stage, blocks)
    for part in list(parts.values())[: cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT]:
        part.requires_grad_(False)
    return Backbone(OrderedDict(body=nn.Sequential(parts)))
