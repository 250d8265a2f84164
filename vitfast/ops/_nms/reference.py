"""Non-maximum suppression in plain PyTorch."""

import torch
from torch import Tensor

from vitfast.ops._nms.conventions import OverlapRule


def nms(
    boxes: Tensor, scores: Tensor, valid: Tensor | None, classes: Tensor | None, rule: OverlapRule, quota: int
) -> Tensor:
    """The first `quota` survivors of one problem."""
    line = scores.cpu().argsort(descending=True, stable=True).to(scores.device)  # NaN of either sign first
    if valid is not None:
        line = line[valid[line]]
    low, high = boxes[:, :2], boxes[:, 2:]
    areas = _area(high - low + rule.margin)
    kept: list[int] = []
    while len(line) and len(kept) < quota:
        best, line = int(line[0]), line[1:]
        kept.append(best)
        sides = high[line].minimum(high[best]) - low[line].maximum(low[best]) + rule.margin
        shared = _area(sides.clamp(min=0))
        suppressed = shared / (areas[best] + areas[line] - shared) > rule.limit
        if classes is not None:
            suppressed &= classes[line] == classes[best]
        line = line[~suppressed]
    return torch.tensor(kept, dtype=torch.int64, device=scores.device)


def _area(sides: Tensor) -> Tensor:
    return sides[:, 0] * sides[:, 1]


def select(
    indices: Tensor,
    counts: Tensor,
    boxes: Tensor,
    scores: Tensor,
    valid: Tensor | None,
    classes: Tensor | None,
    rule: OverlapRule,
) -> None:
    """Fills `indices` and `counts`, for one problem or a batch."""
    indices.fill_(-1)
    for row in range(len(scores)) if scores.dim() == 2 else [...]:
        kept = nms(
            boxes[row], scores[row], None if valid is None else valid[row], classes, rule, indices.shape[-1]
        )
        indices[row][: len(kept)], counts[row] = kept, len(kept)


def mark(survived: Tensor, boxes: Tensor, scores: Tensor, valid: Tensor | None, rule: OverlapRule) -> None:
    """Fills `survived`, for a batch."""
    survived.fill_(False)
    for row, flags in enumerate(survived):
        flags[nms(boxes[row], scores[row], None if valid is None else valid[row], None, rule, len(flags))] = (
            True
        )
