"""Annotations, in COCO's format or the original's, and the aliases that join their class names."""

import csv
import io
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from vitfast.io import Range, read_json, read_lines, upright_rgb, whole_characters
from vitfast.vinvl._datasets import Dataset, is_dataset
from vitfast.vinvl._pictures import TsvPicture, open_picture

PathLike = str | os.PathLike[str]
Namer = Callable[[object], str]

_PARTS = ("categories", "images", "annotations")
_SIDE, _COORDINATE = Range(1, 10**6), Range(-1e7, 1e7)


class Instance(NamedTuple):
    name: str
    bbox: tuple[float, ...]  # x, y, width, height
    attributes: tuple[str, ...]
    crowd: bool
    area: float

    @property
    def described(self) -> bool:
        """Attributes are seldom annotated in full, so a box with none says nothing about them."""
        return bool(self.attributes) and not self.crowd


@dataclass
class Photo:
    path: Path | TsvPicture
    size: tuple[int, int]
    instances: list[Instance] = field(default_factory=list)


def plain_name(name: object) -> str:
    return " ".join(whole_characters(str(name)).casefold().replace("_", " ").split())


class Aliases:
    """Each line of the file lists names of one class. A name on several lines goes with the one that it
    heads, or else with the first."""

    def __init__(self, path: PathLike | None = None) -> None:
        lines = [] if path is None else [re.sub(r"[\t;|]", ",", line) for line in read_lines(path)]
        try:
            rows = [[*filter(None, map(plain_name, row))] for row in csv.reader(lines, skipinitialspace=True)]
        except csv.Error as error:
            raise ValueError(f"{path}: not a table of names ({error})") from error
        rows = [row for row in rows if len(row) > 1]
        if path is not None and not rows:
            raise ValueError(
                f"{path}: expected the names of one class on each line, with commas between them"
            )
        self._heads = {name: row[0] for row in reversed(rows) for name in row} | {r[0]: r[0] for r in rows}

    def __call__(self, name: str) -> str:
        """What all of a class's names have in common."""
        return self._heads.get(plain := plain_name(name), plain)


def read_annotations(
    path: PathLike, images: PathLike, spellings: dict[str, str] | None = None
) -> list[Photo]:
    """Names come as `plain_name` gives them, and `spellings` learns how each was first written."""
    spellings = {} if spellings is None else spellings

    def named(name: object) -> str:
        spellings.setdefault(plain := plain_name(name), " ".join(whole_characters(str(name)).split()))
        return plain

    return _read_dataset(path, named) if is_dataset(path) else _read_coco(path, images, named)


def _read_dataset(path: PathLike, named: Namer) -> list[Photo]:
    """Its yaml names its own pictures. A `rect` includes both of its edge pixels."""
    photos = []
    for picture, size, objects, where in Dataset(path).annotated():
        with _reading(where):
            photos.append(
                photo := Photo(picture, (_SIDE.check("width", size[0]), _SIDE.check("height", size[1])))
            )
            for record in objects:
                x1, y1, x2, y2 = _box(record, "rect", "x1, y1, x2, y2")
                bbox = x1, y1, x2 - x1 + 1, y2 - y1 + 1
                photo.instances.append(_instance(record, named(record["class"]), bbox, {}, named))
    return photos


def _read_coco(path: PathLike, images: PathLike, named: Namer) -> list[Photo]:
    """An annotation's `attributes` are a list of names, or of ids in the file's own `attributes` table."""
    tree = read_json(path)
    if not (isinstance(tree, dict) and all(isinstance(tree.get(part), list) for part in _PARTS)):
        raise ValueError(f"{path}: expected COCO's format, with the lists {', '.join(_PARTS)}")
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    for part in ("attributes", *_PARTS):
        for number, record in enumerate(records if isinstance(records := tree.get(part), list) else []):
            with _reading(f"{path}, {part}[{number}]"):
                if part == "annotations":
                    photo = _find(tables, "images", record["image_id"])
                    name = _find(tables, "categories", record["category_id"])
                    bbox = _box(record, "bbox", "x, y, width, height")
                    photo.instances.append(_instance(record, name, bbox, tables, named))
                elif (key := str(record["id"])) in tables[part]:
                    raise ValueError(f"id {key} comes twice")
                else:
                    tables[part][key] = _photo(record, images) if part == "images" else named(record["name"])
    if twice := [name for name, count in Counter(tables["categories"].values()).items() if count > 1]:
        warnings.warn(
            f"{path}: several categories are called {twice[0]!r}, and count as one: rename any that differs",
            stacklevel=1,
        )
    return list(tables["images"].values())


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"{where}: {f'it has no {error}' if isinstance(error, KeyError) else error}"
        ) from error


def _find(tables: dict[str, dict[str, Any]], part: str, key: object) -> Any:
    if str(key) not in tables.get(part, ()):
        raise ValueError(f"none of the {part} has id {key}")
    return tables[part][str(key)]


def _photo(record: dict[str, Any], images: PathLike) -> Photo:
    path = Path(images, record["file_name"].replace("\\", "/"))
    if not path.is_file():
        raise ValueError(f"there is no picture {path}")
    width, height = (_SIDE.check(side, int(record[side])) for side in ("width", "height"))
    return Photo(path, (width, height))


def _box(record: dict[str, Any], field: str, form: str) -> tuple[float, ...]:
    box = tuple(map(float, record[field])) if isinstance(record[field], list) else ()
    if len(box) != 4 or not all(x in _COORDINATE for x in box):
        raise ValueError(f"{field} must be [{form}], not {record[field]!r:.80}")
    return box


def _instance(
    record: dict[str, Any],
    name: str,
    bbox: tuple[float, ...],
    tables: dict[str, dict[str, Any]],
    named: Namer,
) -> Instance:
    listed = record.get("attributes", record.get("attribute_ids"))
    listed = [listed] if isinstance(listed, str) else listed if isinstance(listed, list) else []
    names = (named(item) if isinstance(item, str) else _find(tables, "attributes", item) for item in listed)
    return Instance(
        name,
        bbox,
        tuple(dict.fromkeys(filter(None, names))),
        bool(int(record.get("iscrowd") or 0)),
        float(record.get("area") or bbox[2] * bbox[3]),
    )


def open_annotated(path: Path | TsvPicture, size: Sequence[int], white: float | None = None) -> Image.Image:
    """The picture as its annotations see it. It may have been scaled, or annotated before its EXIF turn."""

    def fits(width: int, height: int) -> bool:
        return abs(width * size[1] - height * size[0]) <= 2 * (max(size) + max(width, height))

    if fits(*(image := open_picture(path, white)).size):
        return image
    with Image.open(io.BytesIO(path.read_bytes())) as stored:
        if fits(*stored.size):
            stored.getexif().pop(ExifTags.Base.Orientation, None)
            return upright_rgb(stored, white)
    raise ValueError(
        f"{path} is {image.width} x {image.height}, but its annotations say {size[0]} x {size[1]}"
    )
