"""The cases of NMS for `vitfast selftest`."""

from collections.abc import Iterator
from functools import partial

import torch

from vitfast.ops._accuracy import Case, check_exactly
from vitfast.ops._nms.api import batched_nms, multiclass_nms, nms, nms_padded
from vitfast.ops._nms.conventions import CONVENTIONS
from vitfast.ops._nms.samples import clustered_boxes, scattered_boxes


def cases(device: torch.device) -> Iterator[Case]:
    check = partial(partial, check_exactly, device)
    boxes, scores = clustered_boxes(2400).round(), torch.rand(2400).half()  # with ties
    for convention in CONVENTIONS:
        yield convention, check(partial(nms, convention=convention), boxes, scores, 0.5)
    yield "many survivors", check(nms, scattered_boxes(9000), torch.rand(9000), 0.05)
    yield "by class", check(batched_nms, boxes, scores, torch.randint(3, (2400,)), 0.3)
    yield "a batch with a quota", check(nms_padded, boxes.view(2, -1, 4), scores.view(2, -1), 0.7, 100)
    yield (
        "classes over shared boxes",
        check(multiclass_nms, boxes[:300], scores.view(300, 8).repeat(1, 2), 0.3),
    )
    yield "a box per class", check(multiclass_nms, boxes.view(300, 8, 4), scores.view(300, 8), 0.3)
