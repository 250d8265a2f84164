"""Boxes as (x1, y1, x2, y2). The detector counts both edge pixels, so a side is x2 - x1 + 1."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LARGEST_LOG_GROWTH = math.log(1000 / 16)


class BoxList:
    """One image's boxes, and named fields with an entry per box.

    Args:
        image_size: the image's (width, height).
        mode: "xyxy" if `bbox` holds two corners, or "xywh" for a corner and the sides.

    Attributes:
        bbox: float32 (n,4).
        size: the image's (width, height).
    """

    def __init__(self, bbox: Any, image_size: Sequence[int], mode: str = "xyxy") -> None:
        boxes = torch.as_tensor(bbox, dtype=torch.float32)
        if not boxes.numel():
            boxes = boxes.reshape(0, 4)
        if boxes.dim() != 2 or boxes.shape[1] != 4:
            raise ValueError(f"bbox must have shape (n, 4), not {tuple(boxes.shape)}")
        if mode not in ("xyxy", "xywh"):
            raise ValueError(f"mode must be 'xyxy' or 'xywh', not {mode!r}")
        width, height = image_size
        self.bbox, self.size, self.mode = boxes, (width, height), mode
        self.extra_fields: dict[str, Any] = {}

    def add_field(self, field: str, field_data: Any) -> None:
        """Add or replace a field.

        Args:
            field: its name.
            field_data: an entry for each box.
        """
        self.extra_fields[field] = field_data

    def get_field(self, field: str) -> Any:
        """A field's entries.

        Args:
            field: its name.
        """
        return self.extra_fields[field]

    def has_field(self, field: str) -> bool:
        """Whether there is such a field.

        Args:
            field: its name.
        """
        return field in self.extra_fields

    def fields(self) -> list[str]:
        return list(self.extra_fields)

    def convert(self, mode: str) -> "BoxList":
        """The same boxes in another form.

        Args:
            mode: "xyxy" or "xywh".
        """
        if mode == self.mode:
            return self
        low, rest = self.bbox.split(2, 1)
        rest = rest - low + 1 if self.mode == "xyxy" else low + (rest - 1).clamp(min=0)
        return self._with(torch.cat([low, rest], 1), mode=mode)

    def resize(self, size: Sequence[int]) -> "BoxList":
        """The boxes in the same image at another scale.

        Args:
            size: the new (width, height).
        """
        ratios = [new / old for new, old in zip(size, self.size, strict=True)]
        return self._with(self.bbox * self.bbox.new_tensor(ratios * 2), size=size)

    def to(self, device: torch.device | str) -> "BoxList":
        """The boxes and their fields on another device.

        Args:
            device: where to.
        """
        moved = self._with(self.bbox.to(device))
        moved.extra_fields = {
            k: v.to(device) if hasattr(v, "to") else v for k, v in self.extra_fields.items()
        }
        return moved

    def __getitem__(self, rows: Any) -> "BoxList":
        chosen = self._with(self.bbox[rows])
        chosen.extra_fields = {name: values[rows] for name, values in self.extra_fields.items()}
        return chosen

    def __len__(self) -> int:
        return len(self.bbox)

    def __repr__(self) -> str:
        return f"BoxList({len(self)} boxes, size={self.size}, fields={self.fields()})"

    def _with(self, bbox: Tensor, size: Sequence[int] | None = None, mode: str | None = None) -> "BoxList":
        other = BoxList(bbox, size or self.size, mode or self.mode)
        other.extra_fields = dict(self.extra_fields)
        return other


def sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2] + 1


def iou(first: Tensor, second: Tensor) -> Tensor:
    """(n,4) and (m,4) to (n,m)."""
    low, high = first[:, None, :2].maximum(second[:, :2]), first[:, None, 2:].minimum(second[:, 2:])
    shared = (high - low + 1).clamp(min=0).prod(-1)
    return shared / (sides(first).prod(-1)[:, None] + sides(second).prod(-1) - shared)


def clip(boxes: Tensor, size: Tensor) -> Tensor:
    """`size` (..., 2) is the width and height, and broadcasts against the boxes."""
    return boxes.clamp(min=0).minimum(torch.cat([size, size], -1) - 1)


def encode(boxes: Tensor, anchors: Tensor, weights: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    """The deltas (dx, dy, dw, dh) that move `anchors` onto `boxes`."""
    size, anchor_size = sides(boxes), sides(anchors)
    shift = (boxes[..., :2] + size / 2 - (anchors[..., :2] + anchor_size / 2)) / anchor_size
    return torch.cat([shift, (size / anchor_size).log()], -1) * boxes.new_tensor(weights)


def decode(deltas: Tensor, anchors: Tensor, weights: Sequence[float] = (1, 1, 1, 1)) -> Tensor:
    """The inverse of `encode`."""
    shift, growth = (deltas / deltas.new_tensor(weights)).split(2, -1)
    size = sides(anchors)
    centre = shift * size + (anchors[..., :2] + size / 2)
    half = growth.clamp(max=_LARGEST_LOG_GROWTH).exp() * size / 2
    return torch.cat([centre - half, centre + half - 1], -1)
