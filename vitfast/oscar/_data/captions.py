"""The files of captioning and retrieval."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from vitfast.io._text import read_json, read_text
from vitfast.oscar._data.images import Images, KeyedTsv, reading
from vitfast.oscar._data.pickles import load_pickle


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        fields = yaml.load(read_text(path), yaml.BaseLoader)  # every value is a name, so none is converted
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: not valid YAML ({error})") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path}: expected YAML that names the data's files")
    return {key.lower(): value for key, value in fields.items() if value not in ("", "null", "~")}


class CaptionFiles:
    """A yaml that names `feature`, `label`, `caption` and the files of constrained search."""

    def __init__(self, path: Path) -> None:
        self.path, self._names = path, read_yaml(path)

    def find(self, field: str) -> Path | None:
        """A path as it is given, or else relative to the yaml."""
        if (name := self._names.get(field)) is None:
            return None
        for path in (Path(str(name)), self.path.parent / str(name)):
            if path.is_file():
                return path
        raise FileNotFoundError(f"{self.path}: its {field} file, {name}, does not exist")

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
    """(image key, caption), from a list of records, COCO's format, or a dict from image to its captions."""
    stored = read_json(path, (list, dict)) if path.suffix.lower() == ".json" else load_pickle(path)
    records = stored.get("annotations", stored) if isinstance(stored, dict) else stored
    pairs = []
    if isinstance(records, list):
        for number, record in enumerate(records, 1):
            with reading(f"{path}, caption {number}", "an image_id and a caption"):
                pairs.append((str(record["image_id"]), record["caption"].strip()))
    else:
        for key, captions in _lists_by_image(path, records).items():
            with reading(f"{path}, image {key}", "a list of captions"):
                pairs += [(key, caption.strip()) for caption in captions]
    if not pairs:
        raise ValueError(f"{path} holds no captions")
    return pairs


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


def read_keys(path: Path) -> list[str]:
    keys = (line.strip().strip('"') for line in read_text(path).splitlines())
    return list(dict.fromkeys(filter(None, keys)))


def read_word_table(path: Path) -> dict[str, list[str]]:
    """On each line a word, a tab, and tokens between commas."""
    table = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        word, _, rest = line.strip().partition("\t")
        if tokens := re.findall(r'[^\s,"]+', rest):
            table[word.strip()] = tokens
        elif word:
            raise ValueError(f"{path}, line {number}: expected a word, a tab, and tokens between commas")
    return table


def _lists_by_image(path: Path, stored: Any) -> dict[str, list[Any]]:
    with reading(str(path), "a dict from image id to a list, or to the list's JSON"):
        lists = {str(key): json.loads(x) if isinstance(x, str) else x for key, x in stored.items()}
        if wrong := [key for key, value in lists.items() if not isinstance(value, (list, tuple))]:
            raise ValueError(f"image {wrong[0]} has no list")
    return lists
