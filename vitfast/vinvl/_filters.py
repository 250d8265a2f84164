"""From each proposal's scores to an image's detections.

`scores` is (n,C) with the background in column 0. `boxes` is (n,C,4), or (n,1,4) where classes share a box.
A filter returns the proposal and the label of each detection.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vitfast import ops
from vitfast.vinvl._boxes import BoxList, clip, decode
from vitfast.vinvl._config import Config

Choice = tuple[Tensor, Tensor]

_MOST_HALVINGS = 10  # of the score threshold, in mode 0
_MODE_1_IOU = 0.3
_MODE_2_FLOOR = 0.01  # as a share of the score threshold


def detections(
    cfg: Config,
    logits: Tensor,
    deltas: Tensor | None,
    features: Tensor,
    proposals: list[Tensor],
    sizes: list[tuple[int, int]],
) -> tuple[list[BoxList], Tensor]:
    """Each image's detections, and for all of them the row of `logits` that each came from."""
    counts, given = [len(own) for own in proposals], cfg.MODEL.ROI_BOX_HEAD.FORCE_BOXES
    joined = torch.cat(proposals)[:, None]
    if deltas is not None:
        joined = decode(deltas, joined, cfg.MODEL.ROI_HEADS.BBOX_REG_WEIGHTS)
    boxes = [clip(own, own.new_tensor(size)) for own, size in zip(joined.split(counts), sizes, strict=True)]
    scores = list(logits.softmax(-1).split(counts))
    results, sources = [], []
    with torch.no_grad():
        chosen = _choose(cfg, boxes, scores)
    for image, (rows, labels) in enumerate(chosen):
        sources.append(rows + sum(counts[:image]))
        result = BoxList(boxes_of(boxes[image], rows, labels), sizes[image])
        result.extra_fields.update(labels=labels, scores=scores[image][rows, labels])
        if cfg.TEST.OUTPUT_FEATURE:
            result.add_field("box_features", features[sources[-1]])
            if given or cfg.MODEL.ROI_HEADS.NMS_FILTER != 2:
                result.add_field("scores_all", scores[image][rows])
                result.add_field("boxes_all", boxes[image][rows].expand(-1, logits.shape[1], -1))
        results.append(result)
    return results, torch.cat(sources)


def _choose(cfg: Config, boxes: list[Tensor], scores: list[Tensor]) -> list[Choice]:
    if cfg.MODEL.ROI_BOX_HEAD.FORCE_BOXES:
        return [(torch.arange(len(own), device=own.device), _best_class(own)[1]) for own in scores]
    if cfg.MODEL.ROI_HEADS.NMS_FILTER == 2:
        return _class_agnostic(cfg, boxes, scores)
    per_image = _best_surviving_class if cfg.MODEL.ROI_HEADS.NMS_FILTER == 1 else _every_surviving_class
    return [per_image(cfg, *image) for image in zip(boxes, scores, strict=True)]


def boxes_of(boxes: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    return boxes[rows, labels if boxes.shape[1] > 1 else 0]


def top_attributes(cfg: Config, logits: Tensor) -> tuple[Tensor, Tensor]:
    """One image's attribute scores and labels, best first. A label whose score is 0 is filler."""
    head = cfg.MODEL.ROI_ATTRIBUTE_HEAD
    scores = logits.softmax(-1)
    keep = scores > head.POSTPROCESS_ATTRIBUTES_THRESHOLD
    keep[:, 0] = False
    scores = scores * keep
    if (surplus := int(keep.sum()) - head.MAX_NUM_ATTR_PER_IMG) > 0 < head.MAX_NUM_ATTR_PER_IMG:
        # The original counts the zeros too, so with its published threshold this removes nothing.
        scores = scores * (scores >= scores.flatten().kthvalue(surplus + 1).values)
    return scores.topk(min(head.MAX_NUM_ATTR_PER_OBJ, scores.shape[1]))


def _every_surviving_class(cfg: Config, boxes: Tensor, scores: Tensor) -> Choice:
    """Mode 0. A box never suppresses a better one, so one pass at the lowest threshold serves them all."""
    heads = cfg.MODEL.ROI_HEADS
    halvings = _MOST_HALVINGS if heads.MIN_DETECTIONS_PER_IMG else 0
    survived = _survivors(cfg, boxes, scores, heads.NMS, scores > heads.SCORE_THRESH / 2**halvings)
    labels, rows = survived.T.nonzero().unbind(1)
    found = scores[rows, labels]
    for halved in range(halvings + 1):
        keep = found > heads.SCORE_THRESH / 2**halved
        if (count := int(keep.sum())) >= heads.MIN_DETECTIONS_PER_IMG:
            break
    if count > heads.DETECTIONS_PER_IMG:
        keep = found >= found.topk(heads.DETECTIONS_PER_IMG).values[-1]
    order = keep.nonzero().squeeze(1)
    if cfg.MODEL.NMS_CONVENTION == "torchvision":  # within a class by score; the legacy operators, by index
        order = order[found[order].argsort(descending=True, stable=True)]
        order = order[labels[order].argsort(stable=True)]
    return rows[order], labels[order]


def _best_surviving_class(cfg: Config, boxes: Tensor, scores: Tensor) -> Choice:
    """Mode 1."""
    best, labels = (scores * _survivors(cfg, boxes, scores, _MODE_1_IOU, scores > 0)).max(1)
    best, rows = best.sort(descending=True, stable=True)
    rows = rows[: int(_quota(cfg, best))]
    return rows, labels[rows]


def _class_agnostic(cfg: Config, boxes: list[Tensor], scores: list[Tensor]) -> list[Choice]:
    """Mode 2, with one NMS call for the batch. A proposal competes with the box of its best class."""
    heads = cfg.MODEL.ROI_HEADS
    tops, labels = zip(*map(_best_class, scores), strict=True)
    own = [boxes_of(b, torch.arange(len(b), device=b.device), c) for b, c in zip(boxes, labels, strict=True)]
    padded, best = pad_sequence(own, batch_first=True), pad_sequence(list(tops), batch_first=True)
    valid = (padded[..., 2:] >= padded[..., :2]).all(-1) & (best > heads.SCORE_THRESH * _MODE_2_FLOOR)
    most = min(heads.DETECTIONS_PER_IMG, best.shape[1])
    kept, _ = ops.nms_padded(padded, best, heads.NMS, most, valid=valid, convention=cfg.MODEL.NMS_CONVENTION)
    counts = _quota(cfg, best.gather(1, kept.clamp(min=0)) * (kept >= 0)).tolist()
    return [(kept[i, :count], labels[i][kept[i, :count]]) for i, count in enumerate(counts)]


def _best_class(scores: Tensor) -> tuple[Tensor, Tensor]:
    best, labels = scores[:, 1:].max(1)
    return best, labels + 1


def _survivors(cfg: Config, boxes: Tensor, scores: Tensor, iou: float, valid: Tensor) -> Tensor:
    valid[:, 0] = False
    return ops.multiclass_nms(boxes.squeeze(1), scores, iou, valid=valid, convention=cfg.MODEL.NMS_CONVENTION)


def _quota(cfg: Config, ranked: Tensor) -> Tensor:
    """How many of the falling scores to return. Zeros stand for boxes that are out."""
    heads = cfg.MODEL.ROI_HEADS
    confident = (ranked >= heads.SCORE_THRESH).sum(-1)
    return confident.clamp(heads.MIN_DETECTIONS_PER_IMG, heads.DETECTIONS_PER_IMG).minimum(
        (ranked > 0).sum(-1)
    )
