"""Matching anchors and proposals to the true boxes, sampling them, and the five losses."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitfast.vinvl import _boxes
from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._config import Config
from vitfast.vinvl._filters import boxes_of


class Sample(NamedTuple):
    """The candidates of one image that take part in a loss. The positives come first."""

    rows: Tensor
    truths: Tensor  # the true box of each positive


def sample(
    settings: Config, candidates: Tensor, truth: Tensor, usable: Tensor | None = None, rescue: bool = False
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
    positives = _draw(positive, int(settings.BATCH_SIZE_PER_IMAGE * settings.POSITIVE_FRACTION))
    negatives = _draw(negative, settings.BATCH_SIZE_PER_IMAGE - len(positives))
    return Sample(torch.cat([positives, negatives]), matches[positives])


def _draw(eligible: Tensor, most: int) -> Tensor:
    rows = eligible.nonzero().squeeze(1)
    return rows[torch.randperm(len(rows), device=rows.device)[:most]]


def proposal_losses(
    cfg: Config, anchors: Tensor, logits: Tensor, deltas: Tensor, sizes: Tensor, targets: list[BoxList]
) -> dict[str, Tensor]:
    rpn, margin = cfg.MODEL.RPN, cfg.MODEL.RPN.STRADDLE_THRESH
    inside = ((anchors[:, :2] >= -margin) & (anchors[:, 2:] < sizes[:, None] + margin)).all(-1) | (margin < 0)
    sampled, positives, objects, wanted = [], [], [], []
    for image, target in enumerate(targets):
        rows, truths = sample(rpn, anchors, target.bbox, inside[image], rescue=True)
        sampled.append(rows + image * len(anchors))
        positives.append(sampled[-1][: len(truths)])
        objects.append(torch.arange(len(rows), device=rows.device) < len(truths))
        wanted.append(_boxes.encode(target.bbox[truths], anchors[rows[: len(truths)]]))
    logits, deltas = logits.flatten()[torch.cat(sampled)], deltas.flatten(0, 1)[torch.cat(positives)]
    objectness = F.binary_cross_entropy_with_logits(logits, torch.cat(objects).float(), reduction="sum")
    regression = F.smooth_l1_loss(deltas, torch.cat(wanted), reduction="sum", beta=1 / 9)
    count = max(len(logits), 1)
    return {"loss_objectness": objectness / count, "loss_rpn_box_reg": regression / count}


class RegionBatch(NamedTuple):
    boxes: list[Tensor]
    labels: Tensor  # of all regions; 0 is the background
    positives: Tensor  # the rows that the next two belong to
    deltas: Tensor
    attributes: Tensor


def sample_regions(cfg: Config, proposals: list[Tensor], targets: list[BoxList]) -> RegionBatch:
    """The regions that the heads train on, drawn from the proposals and the true boxes."""
    heads = cfg.MODEL.ROI_HEADS
    boxes, labels, deltas, attributes = [], [], [], []
    for proposed, target in zip(proposals, targets, strict=True):
        candidates = torch.cat([proposed, target.bbox])
        rows, truths = sample(heads, candidates, target.bbox)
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


def box_losses(batch: RegionBatch, logits: Tensor, deltas: Tensor) -> dict[str, Tensor]:
    own = boxes_of(deltas, batch.positives, batch.labels[batch.positives])
    count = max(len(logits), 1)
    return {
        "loss_classifier": F.cross_entropy(logits, batch.labels, reduction="sum") / count,
        "loss_box_reg": F.smooth_l1_loss(own, batch.deltas, reduction="sum") / count,
    }


def attribute_loss(cfg: Config, batch: RegionBatch, logits: Tensor) -> Tensor:
    total = -(logits.log_softmax(1) * batch.attributes).sum()
    return cfg.MODEL.ROI_ATTRIBUTE_HEAD.LOSS_WEIGHT * total / max(len(logits), 1)
