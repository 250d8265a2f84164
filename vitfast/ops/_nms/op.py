"""NMS as torch ops. The reference runs inside them too, because its loop could not be traced."""

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._nms.conventions import OverlapRule, overlap_rule
from vitfast.ops._verification import Sample, Trial


def _widened(boxes: Tensor, iou_threshold: float, convention: str) -> tuple[Tensor, OverlapRule]:
    wide = boxes.dtype == torch.float64
    return boxes if wide else boxes.float(), overlap_rule(iou_threshold, convention, wide)


def _allocate_select(backend: str, quota: int, boxes: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch = boxes.shape[:-2]
    return _library.empty((*batch, quota), boxes, torch.int64), _library.empty(batch, boxes, torch.int64)


def _launch_select(
    outputs: tuple[Tensor, Tensor],
    backend: str,
    quota: int,
    boxes: Tensor,
    scores: Tensor,
    valid: Tensor | None,
    classes: Tensor | None,
    iou_threshold: float,
    convention: str,
) -> None:
    boxes, rule = _widened(boxes, iou_threshold, convention)
    _library.kernels(__package__, backend).select(*outputs, boxes, scores, valid, classes, rule)


def _allocate_mark(backend: str, boxes: Tensor, scores: Tensor, *_: object) -> Tensor:
    return _library.empty(scores.shape, scores, torch.bool)


def _launch_mark(
    survived: Tensor,
    backend: str,
    boxes: Tensor,
    scores: Tensor,
    valid: Tensor | None,
    iou_threshold: float,
    convention: str,
) -> None:
    """Each class is one problem of a batch. Shared boxes repeat with a stride of zero."""
    boxes, rule = _widened(boxes, iou_threshold, convention)
    boxes = boxes.expand(scores.shape[1], -1, -1) if boxes.dim() == 2 else boxes.transpose(0, 1)
    valid = None if valid is None else valid.t()
    _library.kernels(__package__, backend).mark(survived.t(), boxes, scores.t(), valid, rule)


def _miniature_select(backend: str, *_: object) -> list[object]:
    """More boxes than are sorted, or compared, at once."""
    boxes, scores = Sample((2100, 4), torch.float32, (4, 1)), Sample((2100,), torch.float32)
    return [backend, 60, boxes, scores, Sample((2100,), torch.bool), None, 0.0213, "torchvision"]


def _miniature_mark(backend: str, boxes: Tensor, *_: object) -> list[object]:
    shape, strides = ((70, 4), (4, 1)) if boxes.dim() == 2 else ((70, 2, 4), (8, 4, 1))
    scores = Sample((70, 2), torch.float32, (2, 1))
    return [backend, Sample(shape, torch.float32, strides), scores, None, 0.1013, "torchvision"]


def _with_proper_boxes(*args: object) -> tuple[object, ...]:
    boxes = next(arg for arg in args if isinstance(arg, Tensor))
    boxes.mul_(8).round_()  # whole numbers, on which every precision agrees
    boxes[..., 2:] = boxes[..., :2] + boxes[..., 2:].abs() + 1
    return args


select = _library.Op(
    "_nms_select(str backend, SymInt quota, Tensor boxes, Tensor scores, Tensor? valid, Tensor? classes, "
    "float iou_threshold, str convention) -> (Tensor, Tensor)",
    _allocate_select,
    _launch_select,
    trial=Trial(
        "nms", _miniature_select, _library.on_backend(_launch_select, "reference"), _with_proper_boxes
    ),
)
mark = _library.Op(
    "_nms_mark(str backend, Tensor boxes, Tensor scores, Tensor? valid, float iou_threshold, str convention)"
    " -> Tensor",
    _allocate_mark,
    _launch_mark,
    trial=Trial("nms", _miniature_mark, _library.on_backend(_launch_mark, "reference"), _with_proper_boxes),
)
