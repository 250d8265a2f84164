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

from vitfast.io import UnknownWhiteError, is_hidden, is_picture, open_image, pictures_in
from vitfast.labelling._examples import Examples, Prediction
from vitfast.labelling._labeller import IMAGE_HEAD
from vitfast.labelling._names import find_classes, match_classes, plain_name
from vitfast.labelling._pixels import Box, Pixels
from vitfast.training import Batch, fingerprint

_SPLITS = {"val", "valid", "validation", "test", "dev"}
_SMALLEST_CROP, _WIDEST_CROP = 0.5, 4 / 3  # of the picture's area, and of its aspect ratio
_MOST_UNREADABLE = 100  # in a row


class Pictures(Examples):
    """Only the names are kept in memory.

    Args:
        white: as `open_image` takes it.
        training: an unreadable picture is then reported and replaced by the next, rather than ending the run.
    """

    def __init__(
        self,
        files: Sequence[str | Path],
        pixels: Pixels,
        *,
        head: str = IMAGE_HEAD,
        white: float | None = None,
        training: bool = False,
        augment: bool = False,
    ) -> None:
        self.files, self.pixels, self.head, self.labels = files, pixels, head, None
        self.white, self.training, self.augment = white, training, augment

    def fingerprint(self) -> str:
        sizes = np.array([os.path.getsize(file) for file in self.files])
        return fingerprint(sizes, None if self.labels is None else np.asarray(self.labels))

    def place(self, index: int) -> str:
        return str(self.files[index])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Batch:
        for _ in range(min(_MOST_UNREADABLE, len(self)) if self.training else 0):
            try:
                return self._example(index)
            except UnknownWhiteError:  # which would drop the dark pictures, and them alone
                raise
            except ValueError as error:
                warnings.warn(f"{error}; the next picture takes its place", stacklevel=1)
                index = (index + 1) % len(self)
        return self._example(index)

    def score(self, predictions: list[Prediction]) -> dict[str, float]:
        return {"accuracy": super().score(predictions)["accuracy"]}

    def _example(self, index: int) -> Batch:
        image = open_image(self.files[index], self.white)
        if self.augment:
            example = self.pixels.of_part(image, _random_crop(*image.size), mirrored=random.random() < 0.5)
        else:
            example = self.pixels(image)
        return example if self.labels is None else example | {"labels": torch.tensor(self.labels[index])}


class ImageFolder(Pictures):
    """`classes` are a model's, which the folders must be among. By default they are the folders' names."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        pixels: Pixels,
        classes: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        folders = sorted(path for path in Path(root).iterdir() if path.is_dir() and not is_hidden(path.name))
        found = {folder.name: files for folder in folders if (files := pictures_in(folder))}
        if {plain_name(name) for name in found} - _SPLITS == {"train"} and len(found) > 1:
            raise ValueError(f"{root} holds splits, not classes: give one of them, such as its train folder")
        if len(found) < (2 if classes is None else 1):
            raise ValueError(f"{root}: expected a folder of pictures for each class, but found {len(found)}")
        if loose := [path.name for path in Path(root).iterdir() if is_picture(path)]:
            warnings.warn(
                f"{root}: {len(loose)} pictures in no class's folder, such as {min(loose)}, are left out",
                stacklevel=1,
            )
        super().__init__([file for files in found.values() for file in files], pixels, **options)
        self.classes = list(found if classes is None else classes)
        self.labels = np.repeat(_indices(root, list(found), classes), list(map(len, found.values())))


def _indices(root: str | os.PathLike[str], folders: list[str], classes: Sequence[str] | None) -> list[int]:
    indices = find_classes(folders, classes or folders)
    seen: dict[object, str] = {}
    for name, index in zip(folders, indices, strict=True):
        twin = name if index is None else seen.setdefault(index if classes else plain_name(name), name)
        if twin != name:
            raise ValueError(
                f"{root}: {twin!r} and {name!r} may be one class: join them, or list both with --classes"
            )
    if None not in indices:
        return [index for index in indices if index is not None]
    if classes and len(folders) == len(classes):  # such as ImageNet's folders, under a published model
        return match_classes(folders, classes, f"{root}: the model")
    raise ValueError(f"{Path(root, folders[indices.index(None)])}: the model has no class of this name")


def _random_crop(width: int, height: int) -> Box:
    area, aspect = random.uniform(_SMALLEST_CROP, 1), _WIDEST_CROP ** random.uniform(-1, 1)
    across, down = width * min(math.sqrt(area * aspect), 1), height * min(math.sqrt(area / aspect), 1)
    left, top = random.uniform(0, width - across), random.uniform(0, height - down)
    return left, top, min(left + across, width), min(top + down, height)
