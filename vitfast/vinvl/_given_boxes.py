"""Boxes to describe in place of the detector's own: a label file of Oscar's, or JSON of lists by key."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitfast.io import TsvFile, parse_json, read_json
from vitfast.vinvl._config import REGIONS

_OVERHANG = 0.1  # how far a box may reach past its picture, as a share of that side


def read_boxes(path: Path, pictures: Mapping[str, object]) -> dict[str, Tensor]:
    """(n,4) for the key of each of `pictures`. Other keys are passed over."""
    boxes: dict[str, Tensor] = {}
    for key, record, where in _records(path):
        if key in boxes:
            raise ValueError(f"{where}: the key {key!r} comes twice")
        if key in pictures:
            boxes[key] = _corners(record, where)
    if absent := [key for key in pictures if key not in boxes]:
        raise ValueError(
            f"{path} has no boxes for {pictures[absent[0]]}, whose key is {absent[0]!r}; see --key"
        )
    return {key: boxes[key] for key in pictures}


def check_within(boxes: Tensor, size: tuple[int, int], picture: object) -> None:
    """Clipping would hide that the boxes were made for a copy of another size."""
    shares = boxes / torch.tensor(size * 2)
    if len(outside := boxes[((shares < -_OVERHANG) | (shares > 1 + _OVERHANG)).any(dim=1)]):
        raise ValueError(f"{picture} is {size[0]} x {size[1]}, so {outside[0].tolist()} is no box of it")


def _records(path: Path) -> Iterator[tuple[str, Any, str]]:
    if path.suffix.lower() == ".json":
        yield from ((key, record, f"{path}, key {key!r:.80}") for key, record in read_json(path).items())
        return
    for row, fields in enumerate(file := TsvFile(path)):
        key, record, *_ = *fields, ""
        yield key, parse_json(record, file.where(row)), file.where(row)


def _corners(record: Any, where: str) -> Tensor:
    refusal = f"{where}: expected a list of boxes, each [x1, y1, x2, y2] or an object with that as its rect"
    try:
        objects = record["objects"] if isinstance(record, dict) else record
        rects = [one["rect"] if isinstance(one, dict) else one for one in objects]
        boxes = torch.tensor(rects, dtype=torch.float32).view(len(rects), 4)
    except (KeyError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(refusal) from error
    if not (boxes.isfinite().all() and (boxes[:, 2:] >= boxes[:, :2]).all()):
        raise ValueError(f"{refusal}, with x1 <= x2 and y1 <= y2")
    if len(boxes) > REGIONS.most:
        raise ValueError(f"{where}: {len(boxes):,} boxes, but the most is {REGIONS.most:,}")
    return boxes
