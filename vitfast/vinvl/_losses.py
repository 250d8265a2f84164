"""Matching anchors and proposals to the true boxes, sampling them, and the five losses.

A loss is a vector, with a term for each sampled anchor or region, so that a step can take one mean of all.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitfast.vinvl import _boxes
from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._config import Config
from vitfast.vinvl._filters import boxes_of
from vitfast.vinvl._inputs import as_batch, checked_targets
from vitfast.vinvl._proposals import propose

if TYPE_CHECKING:
    from vitfast.vinvl._model import AttrRCNN

Generators = Sequence[torch.Generator | None]  # for each image; None is torch's own


class Sample(NamedTuple):
    """The candidates of one image that take part in a loss. The positives come first."""

    rows: Tensor
    truths: Tensor  # the true box of each positive


def sample(
    settings: Config,
    candidates: Tensor,
    truth: Tensor,
    generator: torch.Generator | None = None,
    usable: Tensor | None = None,
    rescue: bool = False,
) -> Sample:
    """With `rescue`, the best candidates for each true box are positive however little they overlap it."""
    overlaps = _boxes.iou(truth, candidates) if len(truth) else candidates.new_zeros(1, len(candidates))
    best, matches = overlaps.max(0)
    positive = best >= settings.FG_IOU_THRESHOLD
    if rescue:
        positive |= (overlaps == overlaps.amax(1, keepdim=True)).any(0)
    positive &= best > 0
    negative = (best < settings.BG_IOU_THRESHOLD) & ~positive
    if usable is not None:
        positive, negative = positive & usable, negative & usable
    positives = _draw(positive, int(settings.BATCH_SIZE_PER_IMAGE * settings.POSITIVE_FRACTION), generator)
    negatives = _draw(negative, settings.BATCH_SIZE_PER_IMAGE - len(positives), generator)
    return Sample(torch.cat([positives, negatives]), matches[positives])


def _draw(eligible: Tensor, most: int, generator: torch.Generator | None) -> Tensor:
    rows = eligible.nonzero().squeeze(1)
    device = rows.device if generator is None else generator.device
    return rows[torch.randperm(len(rows), generator=generator, device=device)[:most].to(rows.device)]


def _anchor_terms(
    cfg: Config,
    anchors: Tensor,
    logits: Tensor,
    deltas: Tensor,
    sizes: Tensor,
    targets: list[BoxList],
    generators: Generators,
) -> dict[str, Tensor]:
    rpn, margin = cfg.MODEL.RPN, cfg.MODEL.RPN.STRADDLE_THRESH
    inside = ((anchors[:, :2] >= -margin) & (anchors[:, 2:] < sizes[:, None] + margin)).all(-1) | (margin < 0)
    sampled, positives, objects, wanted = [], [], [], []
    for image, target in enumerate(targets):
        rows, truths = sample(rpn, anchors, target.bbox, generators[image], inside[image], rescue=True)
        sampled.append(rows + image * len(anchors))
        positives.append(sampled[-1][: len(truths)])
        objects.append(torch.arange(len(rows), device=rows.device) < len(truths))
        wanted.append(_boxes.encode(target.bbox[truths], anchors[rows[: len(truths)]]))
    logits, deltas = logits.flatten()[torch.cat(sampled)], deltas.flatten(0, 1)[torch.cat(positives)]
    objectness = F.binary_cross_entropy_with_logits(logits, torch.cat(objects).float(), reduction="none")
    regression = _box_terms(deltas, torch.cat(wanted), len(logits), beta=1 / 9)
    return {"loss_objectness": objectness, "loss_rpn_box_reg": regression}


def _box_terms(deltas: Tensor, wanted: Tensor, count: int, beta: float = 1.0) -> Tensor:
    """Only positives have a box to find, but the mean is over all `count` that were sampled."""
    terms = F.smooth_l1_loss(deltas, wanted, reduction="none", beta=beta).sum(1)
    return F.pad(terms, (0, count - len(terms)))


class RegionBatch(NamedTuple):
    boxes: list[Tensor]
    labels: Tensor  # of all regions; 0 is the background
    positives: Tensor  # the rows that the next two belong to
    deltas: Tensor
    attributes: Tensor


def _sample_regions(
    cfg: Config, proposals: list[Tensor], targets: list[BoxList], generators: Generators
) -> RegionBatch:
    """The regions that the heads train on, drawn from the proposals and the true boxes."""
    heads = cfg.MODEL.ROI_HEADS
    boxes, labels, deltas, attributes = [], [], [], []
    for proposed, target, generator in zip(proposals, targets, generators, strict=True):
        candidates = torch.cat([proposed, target.bbox])
        rows, truths = sample(heads, candidates, target.bbox, generator)
        boxes.append(candidates[rows])
        labels.append(F.pad(target.get_field("labels")[truths].long(), (0, len(rows) - len(truths))))
        deltas.append(_boxes.encode(target.bbox[truths], boxes[-1][: len(truths)], heads.BBOX_REG_WEIGHTS))
        if cfg.MODEL.ATTRIBUTE_ON:
            shares = _shares(
                target.get_field("attributes").long(), cfg.MODEL.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES
            )
            attributes.append(shares[truths])
    joined = torch.cat(labels)
    positives = joined.nonzero().squeeze(1)
    return RegionBatch(boxes, joined, positives, torch.cat(deltas), torch.cat(attributes or [torch.empty(0)]))


def _shares(attributes: Tensor, count: int) -> Tensor:
    """Lists padded with 0, to a weight of 1/k on each of a box's k attributes."""
    weights = (attributes > 0) / (attributes > 0).sum(1, keepdim=True).clamp(min=1)
    return weights.new_zeros(len(attributes), count).scatter_(1, attributes, weights)


def _first_stage(
    model: "AttrRCNN", images: Sequence[Tensor], targets: Sequence[BoxList] | None, seeds: Sequence[int]
) -> tuple[Tensor, dict[str, Tensor], RegionBatch]:
    """The feature map, the proposal network's losses, and the regions for the heads."""
    cfg, device = model.cfg, model.device
    batch, sizes = as_batch(images, cfg.DATALOADER.SIZE_DIVISIBILITY, device)
    given = [target.to(device) for target in checked_targets(cfg, targets, sizes, True)]
    generators: Generators = [torch.Generator().manual_seed(seed) for seed in seeds] or [None] * len(given)
    features, losses, proposals = model.backbone(batch), {}, [target.bbox[:0] for target in given]
    if not cfg.MODEL.RPN.FORCE_BOXES:
        anchors, logits, deltas = model.rpn(features)
        limits = torch.tensor(sizes, dtype=torch.float32, device=device)
        proposals = propose(cfg, anchors, logits, deltas, limits, True)
        losses = _anchor_terms(cfg, anchors, logits, deltas, limits, given, generators)
    return features, losses, _sample_regions(cfg, proposals, given, generators)


def training_losses(
    model: "AttrRCNN", images: Sequence[Tensor], targets: Sequence[BoxList] | None, seeds: Sequence[int] = ()
) -> dict[str, Tensor]:
    """The terms of each loss. `seeds` settle each image's sample, or else torch's generator does."""
    features, anchor_losses, batch = _first_stage(model, images, targets, seeds)
    box, classes = model.roi_heads.box, batch.labels[batch.positives]
    pooled = box.feature_extractor(features, batch.boxes)
    logits, deltas = box.predictor(pooled)
    losses = {
        "loss_classifier": F.cross_entropy(logits, batch.labels, reduction="none"),
        "loss_box_reg": _box_terms(boxes_of(deltas, batch.positives, classes), batch.deltas, len(logits)),
    }
    if model.cfg.MODEL.ATTRIBUTE_ON:
        pooled = pooled[batch.positives]
        if model.attribute.feature_extractor is not box.feature_extractor:
            labels = batch.labels.split([len(boxes) for boxes in batch.boxes])
            positives = [boxes[own > 0] for boxes, own in zip(batch.boxes, labels, strict=True)]
            pooled = model.attribute.feature_extractor(features, positives)
        terms = -(model.attribute.predictor(pooled, classes).log_softmax(1) * batch.attributes).sum(1)
        losses["loss_attribute"] = model.cfg.MODEL.ROI_ATTRIBUTE_HEAD.LOSS_WEIGHT * terms
    return losses | anchor_losses


def term_counts(
    model: "AttrRCNN", images: Sequence[Tensor], targets: Sequence[BoxList], seeds: Sequence[int]
) -> dict[str, int]:
    """The lengths of `training_losses`, without the work of the heads."""
    _, losses, batch = _first_stage(model, images, targets, seeds)
    heads = {"loss_classifier": batch.labels, "loss_box_reg": batch.labels, "loss_attribute": batch.positives}
    return {name: len(terms) for name, terms in (losses | heads).items()}


def mean_losses(
    model: "AttrRCNN", images: Sequence[Tensor], targets: Sequence[BoxList] | None
) -> dict[str, Tensor]:
    """As the original's training pass returns them."""
    return {name: x.sum() / max(len(x), 1) for name, x in training_losses(model, images, targets).items()}
