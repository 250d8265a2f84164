"""Non-maximum suppression. All four functions take boxes as (x1, y1, x2, y2), and rank and compare alike."""

import numbers
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vitfast.ops._backends import choose
from vitfast.ops._checks import FLOATS, check_number, check_tensor
from vitfast.ops._nms import op
from vitfast.ops._nms.conventions import CONVENTIONS
from vitfast.ops._signatures import per_signature

MAX_BOXES = 2**31 - 1
_CLASS_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, *FLOATS)


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    max_output: int | None = None,
    convention: str = "torchvision",
) -> Tensor:
    """The indices of the boxes that no better kept box overlaps: by falling score, then by rising index.

    Args:
        boxes: (N,4).
        scores: (N). NaN ranks first.
        iou_threshold: from 0 to 1.
        max_output: stop after this many.
        convention: "torchvision" suppresses at IoU > threshold, and gives exactly torchvision's CPU result.
            "legacy_cuda" adds 1 to each side; "legacy_cpu" does too, and suppresses at IoU >= threshold.
    """
    return _checked(boxes, scores, None, iou_threshold, max_output, convention)(boxes, scores, None)


def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    iou_threshold: float,
    *,
    max_output: int | None = None,
    convention: str = "torchvision",
) -> Tensor:
    """`nms` in which boxes with different `idxs` (N) never suppress each other. No coordinate is shifted.

    Args:
        boxes: (N,4).
        scores: (N).
        idxs: (N), each box's class.
        iou_threshold: from 0 to 1.
        max_output: stop after this many.
        convention: as for `nms`.
    """
    check_tensor("boxes", boxes, ("N", 4))
    check_tensor("idxs", idxs, boxes.shape[:1], _CLASS_DTYPES, boxes.device)
    # Only equality matters, so a float stands for its bits. Adding zero makes -0 and 0 the same.
    classes = (idxs.double() + 0.0).view(torch.int64) if idxs.is_floating_point() else idxs.long()
    return _checked(boxes, scores, classes, iou_threshold, max_output, convention)(boxes, scores, classes)


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    *,
    valid: Tensor | None = None,
    convention: str = "torchvision",
) -> tuple[Tensor, Tensor]:
    """`nms` for each image of a batch. The result has a fixed shape, so a GPU never waits for the host.

    Args:
        boxes: (B,N,4).
        scores: (B,N).
        iou_threshold: from 0 to 1.
        max_output: the most that an image keeps.
        valid: bool (B,N). A box that is not valid is neither kept nor able to suppress.
        convention: as for `nms`.

    Returns:
        The int64 indices (B,max_output), padded with -1, and how many each image kept (B).
    """
    check_tensor("boxes", boxes, ("B", "N", 4))
    backend = _backend(boxes, scores, boxes.shape[:2], valid, convention)
    iou_threshold = check_number("iou_threshold", iou_threshold, 0, 1)
    return op.select(backend, _quota(max_output), boxes, scores, valid, None, iou_threshold, convention)


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    valid: Tensor | None = None,
    convention: str = "torchvision",
) -> Tensor:
    """`nms` for each column of `scores`. The result has a fixed shape, so a GPU never waits for the host.

    Args:
        boxes: (N,4), whose overlaps are computed once for all classes; or (N,C,4), a box per class.
        scores: (N,C).
        iou_threshold: from 0 to 1.
        valid: bool (N,C), such as `scores > 0.2`. An entry that is not valid takes no part.
        convention: as for `nms`.

    Returns:
        bool (N,C): whether box n survived in class c.
    """
    per_class = isinstance(boxes, Tensor) and boxes.dim() > 2
    check_tensor("boxes", boxes, ("N", "C", 4) if per_class else ("N", 4))
    backend = _backend(
        boxes, scores, boxes.shape[:2] if per_class else (boxes.shape[0], "C"), valid, convention
    )
    return op.mark(
        backend, boxes, scores, valid, check_number("iou_threshold", iou_threshold, 0, 1), convention
    )


@per_signature
def _checked(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    max_output: int | None,
    convention: str,
) -> Callable[..., Tensor]:
    check_tensor("boxes", boxes, ("N", 4))
    length = boxes.shape[0]
    backend = _backend(boxes, scores, (length,), None, convention)
    iou_threshold = check_number("iou_threshold", iou_threshold, 0, 1)
    quota = length if max_output is None else min(_quota(max_output), length)
    select, is_traced = op.select.route(boxes, scores, classes), torch.jit.is_tracing()

    def keep(boxes: Tensor, scores: Tensor, classes: Tensor | None) -> Tensor:
        indices, counts = select(backend, quota, boxes, scores, None, classes, iou_threshold, convention)
        if is_traced:  # a trace would keep the count as a constant
            return indices[indices >= 0]
        count = counts.item()
        if torch.compiler.is_compiling():
            torch._check(count >= 0)
            torch._check(count <= quota)
        return indices[:count]

    return keep


def _backend(
    boxes: Tensor, scores: Tensor, shape: Sequence[int | str], valid: Tensor | None, convention: str
) -> str:
    """Checks the arguments that go with `boxes`, and chooses the back end."""
    check_tensor("scores", scores, shape, device=boxes.device)
    if scores.numel() > MAX_BOXES:
        raise ValueError(f"scores has {scores.numel()} entries, but the most is {MAX_BOXES}")
    if valid is not None:
        check_tensor("valid", valid, scores.shape, (torch.bool,), boxes.device)
    if convention not in CONVENTIONS:
        raise ValueError(f"convention must be one of {CONVENTIONS}, not {convention!r}")
    return choose("nms", scores if scores.dtype == torch.float64 else boxes)


def _quota(max_output: int) -> int:
    if isinstance(max_output, bool) or not isinstance(max_output, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"max_output must be an integer, not {type(max_output).__name__}")
    if max_output < 0:
        raise ValueError(f"max_output must be at least 0, not {max_output}")
    return max_output if isinstance(max_output, (int, torch.SymInt)) else int(max_output)
