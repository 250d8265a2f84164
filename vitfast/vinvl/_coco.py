"""Annotation files in COCO's format, and the table of aliases that joins their class names."""

import csv
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from vitfast.io import Range, open_image, read_json, read_lines, whole_characters

PathLike = str | os.PathLike[str]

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
    path: Path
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


def read_coco(path: PathLike, images: PathLike) -> list[Photo]:
    """An annotation's `attributes` are a list of names, or of ids in the file's own `attributes` table."""
    tree = read_json(path)
    if not (isinstance(tree, dict) and all(isinstance(tree.get(part), list) for part in _PARTS)):
        raise ValueError(f"{path}: expected COCO's format, with the lists {', '.join(_PARTS)}")
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    for part in ("attributes", *_PARTS):
        for number, record in enumerate(records if isinstance(records := tree.get(part), list) else []):
            try:
                if part == "annotations":
                    _find(tables, "images", record["image_id"]).instances.append(_instance(record, tables))
                elif (key := str(record["id"])) in tables[part]:
                    raise ValueError(f"id {key} comes twice")
                else:
                    tables[part][key] = (
                        _photo(record, images) if part == "images" else plain_name(record["name"])
                    )
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                reason = f"it has no {error}" if isinstance(error, KeyError) else error
                raise ValueError(f"{path}, {part}[{number}]: {reason}") from error
    return list(tables["images"].values())


def _find(tables: dict[str, dict[str, Any]], part: str, key: object) -> Any:
    if str(key) not in tables[part]:
        raise ValueError(f"none of the {part} has id {key}")
    return tables[part][str(key)]


def _photo(record: dict[str, Any], images: PathLike) -> Photo:
    path = Path(images, record["file_name"].replace("\\", "/"))
    if not path.is_file():
        raise ValueError(f"there is no picture {path}")
    width, height = (_SIDE.check(side, int(record[side])) for side in ("width", "height"))
    return Photo(path, (width, height))


def _instance(record: dict[str, Any], tables: dict[str, dict[str, Any]]) -> Instance:
    bbox = tuple(map(float, record["bbox"])) if isinstance(record["bbox"], list) else ()
    if len(bbox) != 4 or not all(x in _COORDINATE for x in bbox):
        raise ValueError(f"bbox must be [x, y, width, height], not {record['bbox']!r:.80}")
    listed = record.get("attributes", record.get("attribute_ids"))
    listed = [listed] if isinstance(listed, str) else listed if isinstance(listed, list) else []
    names = (
        plain_name(item) if isinstance(item, str) else _find(tables, "attributes", item) for item in listed
    )
    return Instance(
        _find(tables, "categories", record["category_id"]),
        bbox,
        tuple(dict.fromkeys(filter(None, names))),
        bool(int(record.get("iscrowd") or 0)),
        float(record.get("area") or bbox[2] * bbox[3]),
    )


def open_annotated(path: PathLike, size: tuple[int, int]) -> Image.Image:
    """The picture as its annotations see it. It may have been scaled, or annotated before its EXIF turn."""

    def fits(width: int, height: int) -> bool:
        return abs(width * size[1] - height * size[0]) <= 2 * (max(size) + max(width, height))

    if fits(*(image := open_image(path)).size):
        return image
    with Image.open(path) as stored:
        if fits(*stored.size):
            return stored.convert("RGB")
    raise ValueError(
        f"{path} is {image.width} x {image.height}, but its annotations say {size[0]} x {size[1]}"
    )
