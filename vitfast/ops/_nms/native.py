"""Non-maximum suppression in the extension."""

from torch import Tensor

from vitfast import _C
from vitfast.ops._library import run_on_device
from vitfast.ops._nms.conventions import OverlapRule


def select(
    indices: Tensor,
    counts: Tensor,
    boxes: Tensor,
    scores: Tensor,
    valid: Tensor | None,
    classes: Tensor | None,
    rule: OverlapRule,
) -> None:
    run_on_device(boxes, _C.nms, boxes, scores.float(), valid, classes, *rule, indices, counts, None)


def mark(survived: Tensor, boxes: Tensor, scores: Tensor, valid: Tensor | None, rule: OverlapRule) -> None:
    run_on_device(boxes, _C.nms, boxes, scores.float(), valid, None, *rule, None, None, survived)
