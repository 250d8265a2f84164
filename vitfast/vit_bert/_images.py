"""Labelled pictures: a folder with a folder for each class."""

import math
import os
import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from vitfast.io import open_image, pictures_in
from vitfast.vit_bert._distillation import plain_name

_SPLITS = {"val", "valid", "validation", "test", "dev"}
_SMALLEST_CROP, _WIDEST_CROP = 0.5, 4 / 3  # of the picture's area, and of its aspect ratio
_MOST_UNREADABLE = 100  # in a row


class ImageFolder:
    """Only the names are kept in memory.

    Args:
        config: gives `image_size` and `num_channels`.
        classes: those of a model, which the folders must be among. By default the folders' names, sorted.
        training: an unreadable picture is then reported and replaced by the next, rather than ending the run.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        config: Any,
        classes: Sequence[str] | None = None,
        *,
        training: bool = False,
        augment: bool = False,
    ) -> None:
        folders = sorted(path for path in Path(root).iterdir() if path.is_dir() and path.name[0] != ".")
        found = {folder.name: files for folder in folders if (files := pictures_in(folder))}
        if {plain_name(name) for name in found} - _SPLITS == {"train"} and len(found) > 1:
            raise ValueError(f"{root} holds splits, not classes: give one of them, such as its train folder")
        if len(found) < (2 if classes is None else 1):
            raise ValueError(f"{root}: expected a folder of pictures for each class, but found {len(found)}")
        self.classes = list(found if classes is None else classes)
        indices = {plain_name(name): index for index, name in enumerate(self.classes)}
        if len(indices) < len(self.classes):
            twin = next(name for i, name in enumerate(self.classes) if indices[plain_name(name)] != i)
            raise ValueError(
                f"{root}: {twin!r} and {self.classes[indices[plain_name(twin)]]!r} are one class"
            )
        if unknown := [name for name in found if plain_name(name) not in indices]:
            raise ValueError(f"{Path(root, unknown[0])}: the model has no class of this name")
        self.files = [file for files in found.values() for file in files]
        self.labels = np.repeat([indices[plain_name(name)] for name in found], list(map(len, found.values())))
        self.size, self.mode = config.image_size, {1: "L", 3: "RGB"}[config.num_channels]
        self.training, self.augment = training, augment

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        for _ in range(min(_MOST_UNREADABLE, len(self)) if self.training else 0):
            try:
                return self._example(index)
            except ValueError as error:
                warnings.warn(f"{error}; the next picture takes its place", stacklevel=1)
                index = (index + 1) % len(self)
        return self._example(index)

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Tensor]:
        pixels = torch.from_numpy(np.stack([example["pixels"] for example in examples])).permute(0, 3, 1, 2)
        labels = torch.tensor([example["label"] for example in examples])
        return {"pixel_values": pixels / 127.5 - 1, "labels": labels}

    def _example(self, index: int) -> dict[str, Any]:
        image = open_image(self.files[index]).convert(self.mode)
        box = _random_crop(*image.size) if self.augment else None
        pixels = np.atleast_3d(
            np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR, box))
        )
        flip = self.augment and random.random() < 0.5
        return {"pixels": pixels[:, ::-1] if flip else pixels, "label": int(self.labels[index])}


def image_processor(config: Any) -> Any:
    """transformers' equal of what `ImageFolder` does to a picture, to save beside a model."""
    halves = [0.5] * config.num_channels
    size = {"height": config.image_size, "width": config.image_size}
    return transformers.ViTImageProcessorPil(size=size, image_mean=halves, image_std=halves)


def _random_crop(width: int, height: int) -> tuple[float, float, float, float]:
    area, aspect = random.uniform(_SMALLEST_CROP, 1), _WIDEST_CROP ** random.uniform(-1, 1)
    across, down = width * min(math.sqrt(area * aspect), 1), height * min(math.sqrt(area / aspect), 1)
    left, top = random.uniform(0, width - across), random.uniform(0, height - down)
    return left, top, min(left + across, width), min(top + down, height)
