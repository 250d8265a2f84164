"""The detector: a C4 Faster R-CNN with an attribute head."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from vitfast.io import check_memory
from vitfast.vinvl import _checkpoints, _filters, _losses
from vitfast.vinvl._backbone import Backbone, make_backbone
from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._checkpoints import LabelMap
from vitfast.vinvl._config import make_config
from vitfast.vinvl._heads import AttributePredictor, BoxPredictor, Head, RegionFeatures
from vitfast.vinvl._inputs import as_batch, checked_targets
from vitfast.vinvl._proposals import ProposalNetwork, propose
from vitfast.vinvl._resnet import stage_width


class AttrRCNN(nn.Module):
    """scene_graph_benchmark's `AttrRCNN`, with its `state_dict`.

    Args:
        cfg: the settings, as `load_config` gives them.

    Attributes:
        cfg: a copy of the settings. Thresholds, counts and switches are read from it at each call.
        label_map: the names of its classes and attributes, if they came with the weights.
    """

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        super().__init__()
        self.cfg = settings = make_config(cfg)
        self.label_map: LabelMap | None = None
        if settings.MODEL.ROI_BOX_HEAD.NUM_CLASSES < 2:
            raise ValueError("MODEL.ROI_BOX_HEAD.NUM_CLASSES counts the background, so it must be at least 2")
        self.backbone = make_backbone(settings)
        self.rpn = ProposalNetwork(settings, stage_width(settings, 3))
        regions = RegionFeatures(settings)
        self.roi_heads: Any = nn.ModuleDict({"box": Head(regions, BoxPredictor(settings, regions.width))})
        if settings.MODEL.ATTRIBUTE_ON:
            shared = settings.MODEL.ROI_ATTRIBUTE_HEAD.SHARE_BOX_FEATURE_EXTRACTOR
            predictor = AttributePredictor(settings, regions.width)
            self.attribute = Head(regions if shared else RegionFeatures(settings), predictor)

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, **hub: Any
    ) -> Self:
        """A detector in eval mode. A file that would leave any weight random is refused.

        Args:
            name: a folder, a weights file or a Hugging Face name. Without a settings file beside them, the
                weights are taken for the released X152-C4's.
            overrides: other settings, by dotted key.
            hub: `token`, `revision`, `cache_dir`, `local_files_only` or `force_download`, for the download.
        """
        cfg, weights, label_map = _checkpoints.find(name, overrides, **hub)
        with torch.device("meta"):
            model = cls(cfg)
        anchors = ProposalNetwork(cfg, 1).anchor_generator.state_dict(prefix="rpn.anchor_generator.")
        _checkpoints.load_weights(model, weights, anchors)
        model.label_map = label_map
        return model.eval()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json, model.safetensors and, if the names are known, labelmap.json.

        Args:
            folder: is made if need be.
        """
        _checkpoints.save(folder, self.cfg, self.state_dict(), self.label_map)

    def with_settings(self, overrides: Mapping[str, Any]) -> Self:
        """The same modules under other thresholds, counts and switches.

        Args:
            overrides: by dotted key.
        """
        other = copy.copy(self)
        other.cfg = make_config(self.cfg, overrides)
        return other

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, images: Any, targets: Sequence[BoxList] | None = None) -> Any:
        """In eval mode a `BoxList` for each image; in training mode a dict of losses.

        Args:
            images: a normalised (3,H,W) tensor, a list of them or a batch.
            targets: for training, or as the boxes to describe under `MODEL.RPN.FORCE_BOXES`.
        """
        if self.training:
            return _losses.mean_losses(self, images, targets)
        cfg, device = self.cfg, self.device
        batch, sizes = as_batch(images, cfg.DATALOADER.SIZE_DIVISIBILITY, device)
        if device.type == "cpu":  # the first stage holds three maps, each of a sixteenth of the pixels
            what, size = f"a batch of shape {tuple(batch.shape)}", batch.nbytes * stage_width(cfg, 1) // 16
            check_memory(what, size, "the batch size, or the INPUT.MIN_SIZE and MAX_SIZE settings")
        given = checked_targets(cfg, targets, sizes, False) if cfg.MODEL.RPN.FORCE_BOXES else []
        features = self.backbone(batch)
        if cfg.MODEL.RPN.FORCE_BOXES:
            return self._detect(features, [target.bbox.to(device) for target in given], sizes)
        limits = torch.tensor(sizes, dtype=torch.float32, device=device)
        anchors, logits, deltas = self.rpn(features)
        _refuse_overflow(logits, deltas)
        return self._detect(features, propose(cfg, anchors, logits, deltas, limits, False), sizes)

    def _detect(
        self, features: Tensor, proposals: list[Tensor], sizes: list[tuple[int, int]]
    ) -> list[BoxList]:
        cfg, box = self.cfg, self.roi_heads.box
        pooled = box.feature_extractor(features, proposals)
        regress = not (cfg.TEST.IGNORE_BOX_REGRESSION or cfg.MODEL.ROI_BOX_HEAD.FORCE_BOXES)
        logits, deltas = box.predictor(pooled, regress)
        _refuse_overflow(logits, deltas)
        results, rows = _filters.detections(cfg, logits, deltas, pooled, proposals, sizes)
        if not cfg.MODEL.ATTRIBUTE_ON:
            return results
        boxes = [result.bbox for result in results]
        unmoved = torch.equal(torch.cat(boxes), torch.cat(proposals)[rows])
        if unmoved and self.attribute.feature_extractor is box.feature_extractor:
            pooled = pooled[rows]
        else:
            pooled = self.attribute.feature_extractor(features, boxes)
        logits = self.attribute.predictor(
            pooled, torch.cat([result.get_field("labels") for result in results])
        )
        _refuse_overflow(logits)
        for result, own in zip(results, logits.split([len(result) for result in results]), strict=True):
            scores, labels = _filters.top_attributes(cfg, own)
            result.extra_fields.update(attr_labels=labels, attr_scores=scores)
        return results

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if type(self.backbone) is nn.Sequential and hasattr(self.backbone, "body"):  # of an earlier release
            self.backbone.__class__ = Backbone


def freeze_detector(model: AttrRCNN, dtype: torch.dtype, precision: str | None) -> AttrRCNN:
    """As --dtype and --precision ask. It may cast the convolutions, so the model must be a copy."""
    from vitfast import freeze

    if dtype not in (torch.float32, torch.bfloat16):
        stages = [module for module in model.modules() if isinstance(module, RegionFeatures)]
        for part in (model.backbone, model.rpn.head.conv, *stages):
            part.to(dtype)
    return freeze(model, precision=precision or ("bfloat16" if dtype == torch.bfloat16 else None))


def _refuse_overflow(*outputs: Tensor | None) -> None:
    """NaN would fail every threshold, and pass for a picture with nothing in it."""
    if not torch.stack([x.isfinite().all() for x in outputs if x is not None]).all():
        raise ValueError("the detector's scores are not finite: check its input and weights, or use float32")
