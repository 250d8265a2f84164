"""The files of captioning and retrieval."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vitfast.io import (
    file_named_in,
    holds_list,
    json_items,
    read_json,
    read_settings,
    read_table,
    read_text,
    whole_characters,
)
from vitfast.oscar._data.images import Images, KeyedTsv, by_text, reading
from vitfast.oscar._data.pickles import load_pickle

_TABLES = ".csv", ".tsv", ".jsonl"
_COLUMNS = [(key, "caption") for key in ("image_id", "key", "image")]


def read_yaml(path: Path) -> dict[str, Any]:
    fields = read_settings(path, "yaml", convert=False)  # every value is a name
    if not isinstance(fields, dict):
        raise ValueError(f"{path}: expected YAML that names the data's files")
    return {key.lower(): value for key, value in fields.items() if value not in ("", "null", "~")}


class CaptionFiles:
    """A yaml that names `feature`, `label`, `caption` and the files of constrained search."""

    def __init__(self, path: Path) -> None:
        self.path, self._names = path, read_yaml(path)

    def find(self, field: str) -> Path | None:
        return None if (name := self._names.get(field)) is None else file_named_in(self.path, field, name)

    def require(self, field: str) -> Path:
        if (path := self.find(field)) is None:
            raise ValueError(f"{self.path} names no {field} file")
        return path

    def images(self, tags: bool) -> Images:
        images = Images([self.require("feature")], [self.require("label")] if tags else [])
        if tags and isinstance(features := images.features[0], KeyedTsv):
            _check_same_keys(features, images.labels[0])
        return images

    def references(self) -> dict[str, list[str]]:
        """For scoring: the file in COCO's format beside the captions, or else the captions."""
        path = self.require("caption")
        coco = path.with_name(f"{path.stem}_coco_format.json")
        return by_image(read_captions(coco if coco.exists() else path))


def _check_same_keys(features: KeyedTsv, labels: KeyedTsv) -> None:
    """The original pairs the two files by row number, so other keys mean that it would mix up images."""
    for key, row in labels.rows.items():
        if features.rows.get(key) != row:
            other = next((repr(key) for key, r in features.rows.items() if r == row), "no such row")
            raise ValueError(f"{labels.file.where(row)}: the key is {key!r}, but {features.path} has {other}")
    if len(features.rows) > (count := len(labels.rows)):
        raise ValueError(f"{features.file.where(count)}: {labels.path} has no such row")


def read_captions(path: Path) -> list[tuple[str, str]]:
    """(image key, caption), from a table, a list of records, COCO's format, or a dict of lists by image."""
    pairs = [(sys.intern(key), whole_characters(text)) for key, text in _captions(path)]
    if not any(text for _, text in pairs):
        raise ValueError(f"{path} holds no captions")
    return pairs


def _captions(path: Path) -> Iterator[tuple[str, ...]]:
    if path.suffix.lower() in _TABLES:
        yield from (tuple(row.values.values()) for row in read_table(path, *_COLUMNS))
        return
    if path.suffix.lower() == ".json":
        stored = json_items(path) if holds_list(path) else read_json(path)
    else:
        stored = load_pickle(path)
    records = stored.get("annotations", stored) if isinstance(stored, dict) else stored
    if isinstance(records, (list, Iterator)):
        for number, record in enumerate(records, 1):
            with reading(f"{path}, caption {number}", "an image_id and a caption"):
                yield str(record["image_id"]), record["caption"].strip()
    else:
        for key, captions in _lists_by_image(path, records).items():
            with reading(f"{path}, image {key}", "a list of captions"):
                yield from ((key, caption.strip()) for caption in captions)


def by_image(pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    captions = defaultdict(list)
    for key, caption in pairs:
        captions[key].append(caption)
    return dict(captions)


def read_candidates(path: Path) -> dict[str, list[tuple[str, int]]]:
    """For each image, the (image, caption index) pairs to rank."""
    stored = _lists_by_image(path, read_json(path) if path.suffix.lower() == ".json" else load_pickle(path))
    with reading(str(path), "a list of (image id, caption index) for each image"):
        return {key: [(str(image), int(index)) for image, index in pairs] for key, pairs in stored.items()}


def read_image_info(path: Path) -> dict[str, int]:
    """NoCaps: the id that the server knows each key by."""
    stored = read_json(path)
    with reading(str(path), "images, each with an open_images_id and an id"):
        return {str(image["open_images_id"]): int(image["id"]) for image in stored["images"]}


def read_keys(path: Path) -> list[str]:
    keys = (line.strip().strip('"') for line in read_text(path).splitlines())
    return list(dict.fromkeys(filter(None, keys)))


def read_word_table(path: Path) -> dict[str, list[str]]:
    """On each line a word, a tab, and tokens between commas."""
    table = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        word, _, rest = line.strip().lower().partition("\t")
        if tokens := re.findall(r'[^\s,"]+', rest):
            table[word.strip(' "')] = tokens
        elif word:
            raise ValueError(f"{path}, line {number}: expected a word, a tab, and tokens between commas")
    return table


def _lists_by_image(path: Path, stored: Any) -> dict[str, list[Any]]:
    with reading(str(path), "a dict from image id to a list, or to the list's JSON"):
        lists = {key: json.loads(x) if isinstance(x, str) else x for key, x in by_text(stored, path).items()}
        if wrong := [key for key, value in lists.items() if not isinstance(value, (list, tuple))]:
            raise ValueError(f"image {wrong[0]} has no list")
    return lists
