"""The pre-training corpus: rows of (image reference, label reference, text), over several data sets."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vitfast.io._tsv import TsvFile
from vitfast.oscar._data.captions import read_yaml
from vitfast.oscar._data.images import Images, KeyedTsv, Labels, reading
from vitfast.oscar._inputs import Image

_CHUNKED = ("googlecc", "sbu", "oi", "objects365", "tagoi")


class Entry(NamedTuple):
    image: str  # the references, such as coco_42 and coco_qa_42_7
    label: str
    text: str
    where: str


class Corpus:
    """It holds 16 bytes for each row, and opens a data set's files when a row first needs them."""

    def __init__(self, path: Path, data_dir: Path | None = None) -> None:
        fields = read_yaml(path)
        with reading(
            str(path), "corpus, corpus_file, and image_feature_path and image_label_path for each set"
        ):
            names, root = fields["corpus"].split("_"), data_dir or path.parent
            self._features = {name: root / fields["image_feature_path"][name] for name in names}
            self._labels = {name: path.parent / fields["image_label_path"][name] for name in names}
            corpus_file = path.parent / fields["corpus_file"]
        for folder in (*self._features.values(), *self._labels.values()):
            if not folder.is_dir():
                raise FileNotFoundError(f"{path}: {folder} is no folder")
        self._file = TsvFile(corpus_file)
        self._rows = np.flatnonzero(np.fromiter((_set_of(key) in names for key in self._file.keys()), bool))  # noqa: SIM118
        if not len(self._rows):
            raise ValueError(f"{corpus_file} has no row of {', '.join(names)}")
        self._opened: dict[Path, Any] = {}
        self.width: int | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Entry:
        fields, where = self._file[row := int(self._rows[index])], self._file.where(row)
        if len(fields) < 3 or not fields[2] or any(fields[3:]):
            raise ValueError(f"{where}: expected an image reference, a label reference and a text")
        image, label = (reference.split("_") for reference in fields[:2])
        if _set_of(fields[0]) != _set_of(fields[1]) or image[-1] != label[-2 if "qa" in label[:-1] else -1]:
            raise ValueError(f"{where}: {fields[0]} and {fields[1]} are not of the same image")
        return Entry(fields[0], fields[1], fields[2], where)

    def first_width(self) -> tuple[int, str]:
        return self._images(self[0]).first_width()

    def image(self, entry: Entry, names: list[str]) -> Image:
        images = self._images(entry)
        images.width = self.width
        images.require(key := _key_of(entry.image, images.features[0]), entry.where, tags=False)
        return images.read(key, names)

    def names(self, entry: Entry) -> list[str]:
        """The answer of a question, or else the image's tags: those that people gave, where there are any."""
        folder = self._labels[_set_of(entry.label)]
        if "qa" in entry.label.split("_")[:-1]:
            answers = self._open(folder / "QA_fileB.tsv", KeyedTsv)
            values, where = answers.values(entry.label.rpartition("_")[2])
            with reading(where, "a whole row of JSON, with labels"):
                return [str(label) for label in json.loads(values[0])["labels"]]
        file = folder / "predictions_gt.tsv"
        labels = self._open(file if file.exists() else folder / "predictions.tsv", Labels)
        return labels.read(_key_of(entry.label, labels), prefer="gt_objects")[0]

    def _images(self, entry: Entry) -> Images:
        folder = self._features[name := _set_of(entry.image)]
        if name in _CHUNKED:
            with reading(entry.where, f"a reference like {name}_<chunk>_<id>"):
                folder /= entry.image.split("_")[1:][-2]
        return self._open(folder / "features.tsv", lambda path: Images([path]))

    def _open(self, path: Path, opener: Callable[[Path], Any]) -> Any:
        if path not in self._opened:
            self._opened[path] = opener(path)
        return self._opened[path]


def _set_of(reference: str) -> str:
    name = reference.partition("_")[0]
    return "googlecc" if name == "cc" else name


def _key_of(reference: str, file: Any) -> str:
    """All that follows the data set's name if that is a key, as a file name may be, or else the last part."""
    rest = reference.partition("_")[2]
    return rest if rest in file.rows else reference.rpartition("_")[2]
