"""The merged training corpus: building it from several annotation files, and reading it."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from vitfast.io import Range, TsvFile, check_vacant, parse_json, read_json, staged_folder, write_tsv
from vitfast.training import fingerprint
from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._checkpoints import LabelMap
from vitfast.vinvl._coco import (
    Aliases,
    Instance,
    PathLike,
    Photo,
    open_annotated,
    plain_name,
    read_annotations,
)
from vitfast.vinvl._config import Config
from vitfast.vinvl._inputs import prepare, resized
from vitfast.vinvl._pictures import TsvPicture

VERSION = 1
COPIES, EXAMPLES = Range(1, 10**6), Range(1, 10**9)  # of a source; of an epoch

_MOST_ATTRIBUTES = 16  # of one box
_FIELDS = "path", "size", "boxes", "labels", "attributes"
_FINGERPRINTED_ROWS = 1000
_ENHANCERS = {
    "BRIGHTNESS": ImageEnhance.Brightness,
    "CONTRAST": ImageEnhance.Contrast,
    "SATURATION": ImageEnhance.Color,
}


class Source(NamedTuple):
    annotations: PathLike
    images: PathLike
    copies: int = 1
    sampled: bool = False  # by class


def merge(
    sources: Sequence[Source], out: PathLike, aliases: Aliases, min_instances: int, sample_to: int
) -> dict[str, Any]:
    """Write the corpus, and return its summary. The first source is the base of the vocabulary."""
    check_vacant(out, "*.safetensors", "*.pth")  # a detector would take the new label map for its own
    if not Path(out, "corpus.json").exists():
        check_vacant(out, "corpus.tsv", "corpus.lineidx", "labelmap.json")
    spellings: dict[str, str] = {}
    classes: dict[str, int] = {}  # by what a class's aliases share
    names, attributes = LabelMap({}, {}), dict[str, int]()
    summaries: list[dict[str, Any]] = []
    repeats: list[int] = []

    def rows() -> Iterator[tuple[int, str]]:
        for index, source in enumerate(sources):  # one at a time in memory
            photos = read_annotations(source.annotations, source.images, spellings)
            for photo in photos:
                photo.instances = [one for one in photo.instances if not one.crowd and _corners(one, photo)]
            if index == 0:
                attributes.update(_drop_rare(photos, aliases, min_instances))
            if not (photos := [photo for photo in photos if photo.instances]):
                floor = f" of a class with {min_instances} instances (--min-instances)" if index == 0 else ""
                raise ValueError(f"{source.annotations} has no usable box{floor}")
            known = len(classes)
            for name, _ in Counter(one.name for photo in photos for one in photo.instances).most_common():
                names.classes.setdefault(classes.setdefault(aliases(name), len(classes) + 1), spellings[name])
            labels = [[classes[aliases(one.name)] for one in photo.instances] for photo in photos]
            times = source.copies * class_aware_repeats(labels, sample_to if source.sampled else 0)
            summaries.append(
                {"annotations": str(source.annotations), "pictures": len(photos)}
                | {"examples": int(times.sum()), "new_classes": len(classes) - known}
            )
            repeats.extend(times.tolist())
            EXAMPLES.check("with these copies and --sample-to, the examples of an epoch", sum(repeats))
            for photo, own in zip(photos, labels, strict=True):
                yield index, json.dumps(_record(photo, own, attributes))

    with staged_folder(out) as stage:
        write_tsv(stage / "corpus.tsv", rows())
        names.attributes.update({index: spellings[name] for name, index in attributes.items()})
        names.write(stage / "labelmap.json")
        summary = {
            "version": VERSION,
            "classes": len(classes),
            "attributes": len(attributes),
            "sources": summaries,
        }
        (stage / "corpus.json").write_text(json.dumps(summary | {"repeats": repeats}) + "\n")
    return summary


def class_aware_repeats(labels: Sequence[Iterable[int]], least: int) -> np.ndarray:
    """How often to take each picture so that every class has `least` instances.

    Rare classes go first, since what they repeat also counts for the common ones.
    """
    pictures_of = defaultdict(list)
    for picture, own in enumerate(labels):
        for label in own:
            pictures_of[label].append(picture)
    repeats, shuffler = np.ones(len(labels), np.int64), np.random.default_rng(0)
    for instances in sorted(pictures_of.values(), key=len):
        if (lacking := least - repeats[instances].sum()) > 0:
            pictures, counts = np.unique(instances, return_counts=True)
            rounds, rest = divmod(lacking, len(instances))
            order = shuffler.permutation(len(pictures))
            repeats[pictures] += rounds
            repeats[pictures[order[counts[order].cumsum() - counts[order] < rest]]] += 1
    return repeats


def _drop_rare(photos: list[Photo], aliases: Aliases, least: int) -> dict[str, int]:
    """Remove the instances of rare classes, and number the attributes that are not rare."""
    counts = Counter(aliases(one.name) for photo in photos for one in photo.instances)
    for photo in photos:
        photo.instances = [one for one in photo.instances if counts[aliases(one.name)] >= least]
    counts = Counter(name for photo in photos for one in photo.instances for name in one.attributes)
    return {name: index for index, (name, count) in enumerate(counts.most_common(), 1) if count >= least}


def _corners(instance: Instance, photo: Photo) -> list[float] | None:
    """The box's first and last pixels within the picture, or None if it covers less than a pixel of it."""
    (x, y, width, height), (right, bottom) = instance.bbox, photo.size
    box = [max(x, 0), max(y, 0), min(x + width, right) - 1, min(y + height, bottom) - 1]
    return box if box[2] >= box[0] and box[3] >= box[1] else None


def _record(photo: Photo, labels: list[int], attributes: dict[str, int]) -> dict[str, Any]:
    file, row = (
        (photo.path.file.path, {"row": photo.path.row})
        if isinstance(photo.path, TsvPicture)
        else (photo.path, {})
    )
    return {
        "path": str(file.absolute()),
        **row,
        "size": photo.size,
        "boxes": [_corners(one, photo) for one in photo.instances],
        "labels": labels,
        "attributes": [[attributes[a] for a in one.attributes if a in attributes] for one in photo.instances],
    }


class Corpus:
    """A merged corpus, with each picture as often as the merge asked for. Rows are read when needed."""

    def __init__(self, folder: PathLike) -> None:
        if not (path := Path(folder, "corpus.json")).is_file():
            raise FileNotFoundError(f"{folder} holds no corpus.json: make it with `vitfast vinvl merge`")
        summary = read_json(path)
        if (version := summary.get("version")) != VERSION:
            raise ValueError(f"{path} has format version {version}; this vitfast reads {VERSION}")
        self.label_map, self._rows = (
            LabelMap.read(Path(folder, "labelmap.json")),
            TsvFile(Path(folder, "corpus.tsv")),
        )
        repeats = summary.get("repeats")
        if not (isinstance(repeats, list) and all(type(x) is int and x > 0 for x in repeats)):
            raise ValueError(f"{path}: expected repeats, with a whole number above 0 for each picture")
        EXAMPLES.check(f"{path}: the sum of its repeats", sum(repeats))
        self._ends, self._tables = np.cumsum(repeats), dict[str, TsvFile]()
        if len(self._ends) != len(self._rows):
            raise ValueError(
                f"{path} counts {len(self._ends)} pictures, but corpus.tsv has {len(self._rows)}"
            )

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._record(int(self._ends.searchsorted(index, "right")))

    def picture(self, record: dict[str, Any]) -> Path | TsvPicture:
        if "row" not in record:
            return Path(record["path"])
        if record["path"] not in self._tables:
            self._tables[record["path"]] = TsvFile(record["path"])
        return TsvPicture(self._tables[record["path"]], record["row"])

    def fingerprint(self) -> str:
        """Without the pictures' paths, so that a run resumes on a corpus that was merged again elsewhere."""
        rows = range(0, len(self._rows), max(1, len(self._rows) // _FINGERPRINTED_ROWS))
        names = [{index: plain_name(name) for index, name in table.items()} for table in self.label_map]
        return fingerprint(names, self._ends, (self._record(row) | {"path": ""} for row in rows))

    def _record(self, row: int) -> dict[str, Any]:
        record = parse_json(self._rows[row][-1], self._rows.where(row))
        if not (isinstance(record, dict) and record.keys() >= {*_FIELDS}):
            raise ValueError(f"{self._rows.where(row)}: expected {', '.join(_FIELDS)}")
        return record


class Example(NamedTuple):
    pixels: Tensor
    target: BoxList
    seed: int  # of its sample of anchors and regions


class Augmented:
    """A corpus as the detector's input: recoloured, scaled and flipped at random, as `cfg.INPUT` says."""

    def __init__(self, corpus: Corpus, cfg: Config, white: float | None = None) -> None:
        self.corpus, self.cfg, self.white = corpus, cfg, white

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, index: int) -> Example:
        record, settings = self.corpus[index], self.cfg.INPUT
        image = _jittered(open_annotated(self.corpus.picture(record), record["size"], self.white), settings)
        size = resized(image.size, random.choice(settings.MIN_SIZE_TRAIN), settings.MAX_SIZE_TRAIN)
        pixels, target = prepare(self.cfg, image, size), BoxList(record["boxes"], record["size"]).resize(size)
        for axis, direction in enumerate(("HORIZONTAL", "VERTICAL")):
            if random.random() < settings.get(f"{direction}_FLIP_PROB_TRAIN", 0):
                pixels, edges = pixels.flip(2 - axis), target.bbox[:, axis::2]
                target.bbox[:, axis::2] = size[axis] - 1 - edges.flip(1)
        padded = [(own + [0] * _MOST_ATTRIBUTES)[:_MOST_ATTRIBUTES] for own in record["attributes"]]
        target.extra_fields.update(labels=torch.tensor(record["labels"]), attributes=torch.tensor(padded))
        return Example(pixels, target, random.getrandbits(63))


def _jittered(image: Image.Image, settings: Config) -> Image.Image:
    """The amounts mean what they do in torchvision's ColorJitter, and likewise come in a random order."""
    keys = [key for key in (*_ENHANCERS, "HUE") if settings.get(key)]
    for key in random.sample(keys, len(keys)):
        amount = settings[key]
        if key == "HUE":
            (hue, *rest), turn = image.convert("HSV").split(), int(255 * random.uniform(-amount, amount))
            turned = hue.point([(value + turn) % 256 for value in range(256)])
            image = Image.merge("HSV", (turned, *rest)).convert("RGB")
        else:
            image = _ENHANCERS[key](image).enhance(random.uniform(max(0, 1 - amount), 1 + amount))
    return image
