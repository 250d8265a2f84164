"""Non-maximum suppression in the extension."""

import torch
from torch import Tensor

from vitfast import _C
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
    _C.nms(boxes, scores.float(), valid, classes, *rule, indices, counts, None, torch.get_num_threads())


def mark(survived: Tensor, boxes: Tensor, scores: Tensor, valid: Tensor | None, rule: OverlapRule) -> None:
    _C.nms(boxes, scores.float(), valid, None, *rule, None, None, survived, torch.get_num_threads())
