"""A pre-training corpus: rows of a text, its image, and for a question its answer."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vitfast.io import TsvFile
from vitfast.oscar._data.captions import read_yaml
from vitfast.oscar._data.images import FeatureDict, Images, KeyedTsv, Labels, reading
from vitfast.oscar._inputs import Image

FORMAT, VERSION = "vitfast-oscar-corpus", 1

_CHUNKED = ("googlecc", "sbu", "oi", "objects365", "tagoi")

Opened = TypeVar("Opened")


class Entry(NamedTuple):
    image: str  # a key, or a reference such as coco_42
    label: str  # an answer or nothing, or a reference such as coco_42 or coco_qa_42_7
    text: str
    where: str


def open_corpus(path: Path, data_dir: Path | None = None) -> "Corpus":
    fields = read_yaml(path)
    return (KeyedCorpus if "format" in fields else OriginalCorpus)(path, fields, data_dir or path.parent)


class Corpus:
    """It holds 16 bytes for each row."""

    file: TsvFile
    rows: np.ndarray  # those of the file that count
    feature_paths: list[Path]
    paths: list[Path]  # of the features and the labels
    width: int | None = None  # the model's, once it is known

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Entry:
        return self._entry(self.file[row := int(self.rows[index])], self.file.where(row))

    @functools.cached_property
    def questions(self) -> np.ndarray:
        """The indices of the rows that have an answer."""
        with self.file.path.open("rb") as file:
            lines = (line for line in file if line.decode("utf-8-sig", "replace").strip("\r\n\t "))
            asked = np.fromiter(
                (self._is_question(line.split(b"\t")) for line in lines), bool, len(self.file)
            )
        return np.flatnonzero(asked[self.rows])

    def first_width(self) -> tuple[int, str]:
        return self._images(self[0]).first_width()

    def image(self, entry: Entry, names: list[str]) -> Image:
        images = self._images(entry)
        images.width = self.width
        images.require(key := self._key(entry.image, images.features[0]), entry.where, tags=False)
        return images.read(key, names)

    def names(self, entry: Entry) -> list[str]:
        """The answer of a question, or else the image's tags."""
        raise NotImplementedError

    def _entry(self, fields: list[str], where: str) -> Entry:
        raise NotImplementedError

    def _is_question(self, fields: list[bytes]) -> bool:
        raise NotImplementedError

    def _images(self, entry: Entry) -> Images:
        raise NotImplementedError

    def _key(self, reference: str, file: KeyedTsv | FeatureDict) -> str:
        return reference


class KeyedCorpus(Corpus):
    """What `vitfast oscar corpus` writes: a row is an image's key as it is, a text, and maybe an answer."""

    def __init__(self, path: Path, fields: dict[str, Any], root: Path) -> None:
        if (fields["format"], fields.get("version")) != (FORMAT, str(VERSION)):
            raise ValueError(
                f"{path} is not version {VERSION} of the {FORMAT} format, which this vitfast reads"
            )
        with reading(str(path), "corpus_file, and lists of features and labels"):
            features, labels = ([root / name for name in fields[kind]] for kind in ("features", "labels"))
            rows = path.parent / fields["corpus_file"]
        self.file, self._all = TsvFile(rows), Images(features, labels)
        self.rows, self.feature_paths, self.paths = np.arange(len(self.file)), features, features + labels
        if not (features and len(self.file)):
            raise ValueError(f"{path} has no rows, or no features")

    def names(self, entry: Entry) -> list[str]:
        if entry.label:
            return [entry.label]
        self._all.require(entry.image, entry.where, tags=True)
        return self._all.tags(entry.image)[0]

    def _entry(self, fields: list[str], where: str) -> Entry:
        key, text, answer, *rest = *fields, "", ""
        if not text or any(rest):
            raise ValueError(f"{where}: expected an image's key, a text, and for a question its answer")
        return Entry(key, answer, text, where)

    def _is_question(self, fields: list[bytes]) -> bool:
        return len(fields) > 2 and bool(fields[2].strip())

    def _images(self, entry: Entry) -> Images:
        return self._all


class OriginalCorpus(Corpus):
    """A row is two references and a text. A data set's files are opened when a row first needs them."""

    def __init__(self, path: Path, fields: dict[str, Any], root: Path) -> None:
        expected = "corpus, corpus_file, and image_feature_path and image_label_path for each set"
        with reading(str(path), expected):
            names = fields["corpus"].split("_")
            self._features = {name: root / fields["image_feature_path"][name] for name in names}
            self._labels = {name: path.parent / fields["image_label_path"][name] for name in names}
            corpus_file = path.parent / fields["corpus_file"]
        for folder in (*self._features.values(), *self._labels.values()):
            if not folder.is_dir():
                raise FileNotFoundError(f"{path}: {folder} is no folder")
        self.file, self._opened = TsvFile(corpus_file), dict[Path, Any]()
        self.rows = np.flatnonzero(np.fromiter((_set_of(key) in names for key in self.file.keys()), bool))  # noqa: SIM118
        if not len(self.rows):
            raise ValueError(f"{corpus_file} has no row of {', '.join(names)}")
        self.feature_paths = [
            file
            for name, folder in self._features.items()
            for file in sorted(folder.glob("*/features.tsv" if name in _CHUNKED else "features.tsv"))
        ]
        labels = (x for folder in self._labels.values() for x in (_tag_file(folder), folder / "QA_fileB.tsv"))
        self.paths = [*self.feature_paths, *filter(Path.exists, labels)]

    def names(self, entry: Entry) -> list[str]:
        """Tags that people gave are preferred."""
        folder = self._labels[_set_of(entry.label)]
        if "qa" in entry.label.split("_")[:-1]:
            answers = self._open(folder / "QA_fileB.tsv", KeyedTsv)
            values, where = answers.values(entry.label.rpartition("_")[2])
            with reading(where, "a whole row of JSON, with labels"):
                return [str(label) for label in json.loads(values[0])["labels"]]
        labels = self._open(_tag_file(folder), Labels)
        return labels.read(self._key(entry.label, labels), prefer="gt_objects")[0]

    def _entry(self, fields: list[str], where: str) -> Entry:
        if len(fields) < 3 or not fields[2] or any(fields[3:]):
            raise ValueError(f"{where}: expected an image reference, a label reference and a text")
        image, label = (reference.split("_") for reference in fields[:2])
        if _set_of(fields[0]) != _set_of(fields[1]) or image[-1] != label[-2 if "qa" in label[:-1] else -1]:
            raise ValueError(f"{where}: {fields[0]} and {fields[1]} are not of the same image")
        return Entry(fields[0], fields[1], fields[2], where)

    def _is_question(self, fields: list[bytes]) -> bool:
        return len(fields) > 1 and b"qa" in fields[1].split(b"_")[:-1]

    def _images(self, entry: Entry) -> Images:
        folder = self._features[name := _set_of(entry.image)]
        if name in _CHUNKED:
            with reading(entry.where, f"a reference like {name}_<chunk>_<id>"):
                folder /= entry.image.split("_")[1:][-2]
        return self._open(folder / "features.tsv", lambda path: Images([path]))

    def _key(self, reference: str, file: KeyedTsv | FeatureDict) -> str:
        """All that follows the data set's name if that is a key, as a file name may be, or else the end."""
        rest = reference.partition("_")[2]
        return rest if rest in file.rows else reference.rpartition("_")[2]

    def _open(self, path: Path, opener: Callable[[Path], Opened]) -> Opened:
        if path not in self._opened:
            self._opened[path] = opener(path)
        return self._opened[path]


def _set_of(reference: str) -> str:
    name = reference.partition("_")[0]
    return "googlecc" if name == "cc" else name


def _tag_file(folder: Path) -> Path:
    return file if (file := folder / "predictions_gt.tsv").exists() else folder / "predictions.tsv"
