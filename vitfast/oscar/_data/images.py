"""Region features and detected tags, by image key. Only keys and offsets are held in memory."""

import base64
import functools
import itertools
import json
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitfast.io import TsvFile, picture_size, read_json
from vitfast.oscar._data.pickles import StoredTensor, load_pickle
from vitfast.oscar._encoder import check_width
from vitfast.oscar._inputs import Image

_COMPARED_AT_ONCE = 256  # of the keys that several files have; the others are compared when they are read
_ROW_MAPS = {  # the files whose rows by key lie beside them
    "features.tsv": "imageid2idx.json",
    "predictions_gt.tsv": "imageid2idx.json",
    "QA_fileB.tsv": "QA_qaid2idx.json",
}


@contextmanager
def reading(where: str, expected: str) -> Iterator[None]:
    """Turns whatever a malformed record raises into an error that says where it is."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{where}: expected {expected} ({detail:.200})") from error


def by_text(stored: dict[Any, Any], path: Path) -> dict[str, Any]:
    """Image ids are compared as text, so a pickle may not have both 7 and "7"."""
    found = {str(key): value for key, value in stored.items()}
    if len(found) < len(stored):
        ((key, _),) = Counter(map(str, stored)).most_common(1)
        raise ValueError(f"{path} has the key {key} twice, as a number and as a text")
    return found


class KeyedTsv:
    def __init__(self, path: Path) -> None:
        self.path, self.file = path, TsvFile(path)
        self._map = path.with_name(_ROW_MAPS[path.name]) if path.name in _ROW_MAPS else None
        if self._map is not None and self._map.exists():
            self.rows: dict[str, int] = read_json(self._map)
            if not all(isinstance(row, int) and 0 <= row < len(self.file) for row in self.rows.values()):
                raise ValueError(f"{self._map} names rows that {path.name}, with {len(self.file)}, lacks")
            return
        self.rows = {}
        for row, key in enumerate(self.file.keys()):
            if (first := self.rows.setdefault(key, row)) != row:
                raise ValueError(f"{self.file.where(row)}: the key {key!r} is that of row {first + 1} too")

    def values(self, key: str) -> tuple[list[str], str]:
        """The fields after the key, and where they are."""
        if (row := self.rows.get(key)) is None:
            raise ValueError(f"{self.path} has no row for {key!r}")
        found, *values = self.file[row]
        if found != key:
            raise ValueError(f"{self.file.where(row)}: the key is {found!r}, but {self._map} says {key!r}")
        return values, self.file.where(row)


class FeatureTsv(KeyedTsv):
    """Either of Oscar's layouts, or scene_graph_benchmark's objects, which each carry their `feature`."""

    def read(self, key: str) -> tuple[Tensor, str]:
        values, where = self.values(key)
        expected = "a whole row of features: a count and base64, or JSON with num_boxes and features"
        with reading(where, expected):
            record = (
                json.loads(values[0]) if len(values) == 1 else {"num_boxes": values[0], "features": values[1]}
            )
            has_objects = isinstance(record, list) or "objects" in record
        if has_objects:
            return self._from_objects(key, record, where), where
        with reading(where, expected):
            count = int(record["num_boxes"])
            numbers = np.frombuffer(base64.b64decode(record["features"], validate=True), "<f4")
            if not 0 <= count <= len(numbers) or (len(numbers) % count if count else len(numbers)):
                raise ValueError(f"{len(numbers)} numbers do not make {count} regions")
        return torch.tensor(numbers).view(count, len(numbers) // max(count, 1)), where

    def _from_objects(self, key: str, record: Any, where: str) -> Tensor:
        with reading(where, "objects that each have a feature, and a rect for the six position values"):
            if not (objects := record if isinstance(record, list) else record["objects"]):
                return torch.empty(0, 0)
            pooled = [np.frombuffer(base64.b64decode(x["feature"], validate=True), "<f4") for x in objects]
            boxes = np.array([x["rect"] for x in objects], np.float32).reshape(len(objects), 4)
            features = np.stack(pooled)
            size = (int(record["image_w"]), int(record["image_h"])) if "image_w" in record else None
        corners = torch.from_numpy(boxes) / torch.tensor(2 * (size or picture_size(*self._sizes.values(key))))
        return torch.cat([torch.from_numpy(features), corners, corners[:, 2:] - corners[:, :2]], 1)

    @functools.cached_property
    def _sizes(self) -> KeyedTsv:
        if len(found := list(self.path.parent.glob("*hw.tsv"))) != 1:
            raise ValueError(
                f"{self.path} does not tell its pictures' sizes, which the six position values need: put "
                "the data set's hw file beside it, as the only *hw.tsv"
            )
        return KeyedTsv(found[0])


class FeatureDict:
    """`torch.save` of a dict from image id to tensor."""

    def __init__(self, path: Path) -> None:
        self.path, stored = path, load_pickle(path)
        if not isinstance(stored, dict) or not all(isinstance(x, StoredTensor) for x in stored.values()):
            raise ValueError(f"{path}: expected a dict from image id to a tensor of region features")
        self.rows = by_text(stored, path)

    def read(self, key: str) -> tuple[Tensor, str]:
        with reading(where := f"{self.path}, image {key}", "a (regions, width) tensor"):
            if len(shape := self.rows[key].shape) != 2:
                raise ValueError(f"its shape is {shape}")
            return self.rows[key].read(self.path).float(), where


class Labels(KeyedTsv):
    """Key and JSON: a list of detections, or an object that holds one."""

    def read(self, key: str, prefer: str = "objects") -> tuple[list[str], list[float]]:
        values, where = self.values(key)
        with reading(where, "a whole row of JSON, with a class for each detected object"):
            record = json.loads(values[0])
            objects = (
                record if isinstance(record, list) else record[prefer if prefer in record else "objects"]
            )
            return [str(x["class"]) for x in objects], [float(x.get("conf", 1)) for x in objects]


class Images:
    """Feature files and label files. A key that several of one kind have must be the same picture in all.

    With no feature file, as for a model that reads only text, every key is an image with no regions.
    """

    def __init__(self, features: Sequence[Path], labels: Sequence[Path] = ()) -> None:
        self.features = [(FeatureTsv if p.suffix.lower() == ".tsv" else FeatureDict)(p) for p in features]
        self.labels = [Labels(path) for path in labels]
        self.feature_paths, self.paths = list(features), [*features, *labels]
        self.width: int | None = None  # the model's, once it is known
        self._compared: set[str] = set()

    def require(self, key: str, where: str, tags: bool) -> None:
        """Fail now, and not when an epoch gets to `key`."""
        if tags and not self.labels:
            raise ValueError(f"{where}: found no tags for image {key!r}. Give --labels, or --no-tags")
        kinds: list[Sequence[KeyedTsv | FeatureDict]] = (
            [self.features, self.labels] if tags else [self.features]
        )
        for files in filter(None, kinds):
            if not any(key in file.rows for file in files):
                raise ValueError(f"{where}: image {key!r} is not in {', '.join(str(f.path) for f in files)}")
        if len(self._compared) < _COMPARED_AT_ONCE:
            self._compare(key)

    def first_width(self) -> tuple[int, str]:
        """The width of the first image that has a region, and where that is."""
        for file in self.features:
            for features, where in map(file.read, file.rows):
                if len(features):
                    return features.shape[1], where
        raise ValueError(f"{self.features[0].path} holds no regions")

    def read(self, key: str, names: Sequence[str] | None = None) -> Image:
        """`names` stand in for the label files' tags."""
        self._compare(key)
        features = torch.empty(0, self.width or 0)
        if self.features:
            file = next((file for file in self.features if key in file.rows), self.features[0])
            found, where = file.read(key)
            if len(found) and self.width is not None:
                check_width(found.shape[1], self.width, where)
            if not found.isfinite().all():
                raise ValueError(f"{where}: a feature is NaN or infinite")
            features = found if len(found) else features
        return Image(features, *self.tags(key)) if names is None else Image(features, names)

    def tags(self, key: str) -> tuple[list[str], list[float]]:
        return next((file.read(key) for file in self.labels if key in file.rows), ([], []))

    def _compare(self, key: str) -> None:
        if key in self._compared or max(len(self.features), len(self.labels)) < 2:
            return
        kinds: list[tuple[Sequence[Any], Any]] = [(self.features, torch.equal), (self.labels, operator.eq)]
        for files, same in kinds:
            for first, second in itertools.pairwise(file for file in files if key in file.rows):
                if not same(first.read(key)[0], second.read(key)[0]):
                    raise ValueError(
                        f"the key {key!r} stands for one picture in {first.path}, and for another in "
                        f"{second.path}. Give each split its own files, as with --valid-features and "
                        "--valid-labels, or extract them from one folder, so that their keys differ"
                    )
                self._compared.add(key)


def feature_files(given: Sequence[Path], beside: Path, names: Sequence[str] = ()) -> list[Path]:
    """Files as given. In a folder, or beside the data if none is given: the first that has a usual name, or
    else all of the caption layout."""
    found = []
    for place in given or [beside.parent]:
        usual = [place / name for name in (*names, "features.tsv")]
        if not place.is_dir():
            found.append(place)
        elif file := next((path for path in usual if path.exists()), None):
            found.append(file)
        elif others := sorted(place.glob("*feature.tsv")):
            found += others
        elif (place / "predictions.tsv").exists():  # scene_graph_benchmark's holds the features too
            found.append(place / "predictions.tsv")
        else:
            raise FileNotFoundError(f"{place} holds no {' or '.join(p.name for p in usual)}: give --features")
    return list(dict.fromkeys(found))


def label_files(given: Sequence[Path], features: Sequence[Path]) -> list[Path]:
    """Files as given, or those that lie beside the features under their usual names."""
    usual = (
        path.with_name(path.name.replace("feature.tsv", "label.tsv"))
        if path.name.endswith("feature.tsv")
        else path.with_name("predictions.tsv")
        for path in features
    )
    return list(given) or [path for path in dict.fromkeys(usual) if path.exists()]
