"""Pictures to learn from: any files, or a folder with a folder for each class."""

import math
import os
import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitfast.io import open_image, pictures_in
from vitfast.labelling._loading import HALVES, Normalisation
from vitfast.labelling._names import match_classes, plain_name
from vitfast.training import fingerprint

_SPLITS = {"val", "valid", "validation", "test", "dev"}
_SMALLEST_CROP, _WIDEST_CROP = 0.5, 4 / 3  # of the picture's area, and of its aspect ratio
_MODES = {1: "L", 3: "RGB"}
_MOST_UNREADABLE = 100  # in a row


class Pictures:
    """Only the names are kept in memory.

    Args:
        config: gives `image_size` and `num_channels`.
        training: an unreadable picture is then reported and replaced by the next, rather than ending the run.
    """

    labels: Any = None

    def __init__(
        self,
        files: Sequence[str | Path],
        config: Any,
        normalisation: Normalisation = HALVES,
        *,
        training: bool = False,
        augment: bool = False,
    ) -> None:
        if config.num_channels not in _MODES or not isinstance(config.image_size, int):
            raise ValueError("the model must take square pictures, of 1 or 3 channels")
        self.files, self.size, self.mode = files, config.image_size, _MODES[config.num_channels]
        self.mean, self.std = (torch.tensor(values).view(-1, 1, 1) for values in normalisation)
        self.training, self.augment = training, augment

    def fingerprint(self) -> str:
        return fingerprint(np.array([os.path.getsize(file) for file in self.files]), self.labels)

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
        batch = {"pixel_values": (pixels / 255 - self.mean) / self.std}
        if self.labels is not None:
            batch["labels"] = torch.tensor([example["label"] for example in examples])
        return batch

    def _example(self, index: int) -> dict[str, Any]:
        image = open_image(self.files[index]).convert(self.mode)
        box = _random_crop(*image.size) if self.augment else None
        pixels = np.atleast_3d(
            np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR, box))
        )
        flip = self.augment and random.random() < 0.5
        label = None if self.labels is None else int(self.labels[index])
        return {"pixels": pixels[:, ::-1] if flip else pixels, "label": label}


class ImageFolder(Pictures):
    """`classes` are a model's, which the folders must be among. By default they are the folders' names."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        config: Any,
        classes: Sequence[str] | None = None,
        normalisation: Normalisation = HALVES,
        **options: bool,
    ) -> None:
        folders = sorted(path for path in Path(root).iterdir() if path.is_dir() and path.name[0] != ".")
        found = {folder.name: files for folder in folders if (files := pictures_in(folder))}
        if {plain_name(name) for name in found} - _SPLITS == {"train"} and len(found) > 1:
            raise ValueError(f"{root} holds splits, not classes: give one of them, such as its train folder")
        if len(found) < (2 if classes is None else 1):
            raise ValueError(f"{root}: expected a folder of pictures for each class, but found {len(found)}")
        super().__init__(
            [file for files in found.values() for file in files], config, normalisation, **options
        )
        self.classes = list(found if classes is None else classes)
        self.labels = np.repeat(_indices(root, list(found), self.classes), list(map(len, found.values())))


def _indices(root: str | os.PathLike[str], folders: list[str], classes: list[str]) -> list[int]:
    seen: dict[str, str] = {}
    for name in folders:
        if (twin := seen.setdefault(plain_name(name), name)) != name:
            raise ValueError(f"{root}: {twin!r} and {name!r} are one class")
    indices = {plain_name(name): index for index, name in enumerate(classes)}
    if not (unknown := [name for plain, name in seen.items() if plain not in indices]):
        return [indices[plain] for plain in seen]
    if len(folders) == len(classes):  # such as ImageNet's folders, under a published model
        return match_classes(folders, classes, f"{root}: the model")
    raise ValueError(f"{Path(root, unknown[0])}: the model has no class of this name")


def _random_crop(width: int, height: int) -> tuple[float, float, float, float]:
    area, aspect = random.uniform(_SMALLEST_CROP, 1), _WIDEST_CROP ** random.uniform(-1, 1)
    across, down = width * min(math.sqrt(area * aspect), 1), height * min(math.sqrt(area / aspect), 1)
    left, top = random.uniform(0, width - across), random.uniform(0, height - down)
    return left, top, min(left + across, width), min(top + down, height)
