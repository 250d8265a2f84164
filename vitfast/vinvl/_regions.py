"""What the detector found in a picture, and its form in Oscar's files."""

import base64
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitfast.io import TsvFile
from vitfast.vinvl._drawing import draw_boxes
from vitfast.vinvl._pictures import Picture, open_picture

POSITION_VALUES = 6


@dataclass(frozen=True)
class Regions:
    """What the detector found in one picture. Tensors are float32 and on the CPU.

    Args:
        size: the upright picture's (width, height).
        boxes: (n,4) as x1, y1, x2, y2, in its pixels.
        names, scores: each region's class, and its probability.
        attributes: for each region, the names of its attributes with their scores, best first.
        features: (n,2054): the 2048 pooled values, then the box's corners and sides as shares of `size`.
    """

    size: tuple[int, int]
    boxes: Tensor
    names: list[str]
    scores: Tensor
    attributes: list[dict[str, float]]
    features: Tensor

    def __len__(self) -> int:
        return len(self.names)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Mapping[str, "Regions"]:
        """What `vitfast extract` wrote, by key. A picture's row is read when it is asked for.

        Args:
            path: a feature file of either layout, or a folder that holds one.
        """
        return _Extracted(Path(path))

    def objects(self) -> list[dict[str, Any]]:
        """The regions as Oscar's label files list them."""
        rows = zip(self.names, self.boxes.tolist(), self.scores.tolist(), self.attributes, strict=True)
        return [
            {"class": name, "rect": box, "conf": score, "attributes": [*own], "attr_scores": [*own.values()]}
            for name, box, score, own in rows
        ]

    def draw(self, picture: Picture, white: float | None = None) -> Image.Image:
        """A copy of the picture with each box, its best attribute, its name and its score.

        Args:
            picture: the path or PIL image that these regions are of.
            white: as for `RegionExtractor`.
        """
        rows = zip(self.attributes, self.names, self.scores.tolist(), strict=True)
        labels = [" ".join([*list(attributes)[:1], name, f"{score:.2f}"]) for attributes, name, score in rows]
        return draw_boxes(open_picture(picture, white), self.boxes.tolist(), labels)


def to_fields(regions: Regions) -> tuple[str, int, str]:
    """The values of a row in predictions.tsv, then those in features.tsv."""
    record = {"image_h": regions.size[1], "image_w": regions.size[0], "objects": regions.objects()}
    values = base64.b64encode(regions.features.numpy().astype("<f4").tobytes()).decode()
    return json.dumps(record), len(regions), values


def from_fields(labels: str, values: str) -> Regions:
    """The inverse of `to_fields`, which also takes the caption layout's bare list of objects."""
    record = json.loads(labels)
    objects = record if isinstance(record, list) else record["objects"]
    numbers = torch.tensor(np.frombuffer(base64.b64decode(values, validate=True), "<f4"))
    features = numbers.view(len(objects), len(numbers) // max(len(objects), 1))
    boxes = torch.tensor([one["rect"] for one in objects], dtype=torch.float32).view(len(objects), 4)
    return Regions(
        _size_from(boxes, features) if isinstance(record, list) else (record["image_w"], record["image_h"]),
        boxes,
        [one["class"] for one in objects],
        torch.tensor([one["conf"] for one in objects], dtype=torch.float32),
        [dict(zip(one["attributes"], one["attr_scores"], strict=True)) for one in objects],
        features,
    )


def _size_from(boxes: Tensor, features: Tensor) -> tuple[int, int]:
    """A corner is there both in pixels and as a share of the size. With no region, the size is (0, 0)."""
    if not len(boxes):
        return 0, 0
    width, height = (boxes[:, 2:].amax(0) / features[:, -4:-2].amax(0)).nan_to_num(0).round().int().tolist()
    return width, height


class _Extracted(Mapping[str, Regions]):
    def __init__(self, path: Path) -> None:
        if path.is_dir():
            found = sorted([*path.glob("*.feature.tsv"), *path.glob("features.tsv")])
            if len(found) != 1:
                raise ValueError(f"{path} holds {len(found)} feature files: name the one to read")
            path = found[0]
        is_split = path.name.endswith("feature.tsv")
        labels = path.name.removesuffix("feature.tsv") + "label.tsv" if is_split else "predictions.tsv"
        self._features, self._labels = TsvFile(path), TsvFile(path.with_name(labels))
        self._rows = {key: row for row, key in enumerate(self._features.keys())}
        if list(self._labels.keys()) != list(self._rows):
            raise ValueError(f"{path} and {labels} do not have the same keys, in the same order")

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __getitem__(self, key: str) -> Regions:
        _, *values = self._features[row := self._rows[key]]
        try:
            encoded = json.loads(values[0])["features"] if len(values) == 1 else values[1]
            return from_fields(self._labels[row][1], encoded)
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            where = self._features.where(row)
            raise ValueError(f"{where}: not as `vitfast extract` writes it ({error!r:.200})") from error
