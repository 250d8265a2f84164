"""A folder of pictures to Oscar's feature and label files.

Ranks never talk. Each journals its share, and whichever finds the journal complete writes the files.
"""

import base64
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock
from tqdm import tqdm

from vitfast.io import find_images, read_json, staged_folder, write_tsv
from vitfast.training import fingerprint
from vitfast.vinvl._extractor import RegionExtractor, Regions
from vitfast.vinvl._given_boxes import read_boxes
from vitfast.vinvl._journal import Entry, Journal

VERSION = 1
_DRAWN = "drawn"


def keyed_images(sources: Sequence[str | os.PathLike[str]], style: str, out: Path) -> dict[str, Path]:
    """By `style`: the path below the given folder without its suffix, that with it, or its last number."""
    pictures: dict[str, Path] = {}
    for source in map(Path, sources):
        # `out` may lie among the pictures.
        drawn = os.path.relpath((out / _DRAWN).resolve(), source.resolve())
        for path in find_images([source]):
            name = Path(path.name) if path == source else path.relative_to(source)
            if name.is_relative_to(drawn):
                continue
            key = (name if style == "name" else name.with_suffix("")).as_posix()
            if style == "number":
                if not (numbers := re.findall(r"[0-9]+", name.stem)):
                    raise ValueError(f"{path}: --key number needs a number in every file name")
                key = str(int(numbers[-1]))
            key = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in key).strip() or "_"
            if pictures.setdefault(key, path) != path:
                raise ValueError(f"{pictures[key]} and {path} would share the key {key!r}; see --key")
    return pictures


@dataclass
class Extraction:
    pictures: dict[str, Path]
    out: Path
    layout: str  # "caption" or "retrieval"
    name: str
    captions: Path | None = None  # for the yaml file to name
    boxes: Path | None = None  # to describe, in place of the detector's own

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.+-]*", self.name):
            raise ValueError(f"--name must be letters, digits and _.+- alone, not {self.name!r}")
        if self.captions is not None and not (self.layout == "caption" and self.captions.is_file()):
            raise ValueError(f"--captions {self.captions}: must be a file, and goes with the caption layout")
        self._boxes = None if self.boxes is None else read_boxes(self.boxes, self.pictures)
        if self.layout == "retrieval":
            self.name = "features"
        self._manifest, self._work = (
            self.out / f"{self.name}.extract.json",
            self.out / f".{self.name}.partial",
        )
        self._journal, self._lock = Journal(self._work), FileLock(self.out / ".lock")

    def run(
        self, extractor: RegionExtractor, rank: int, ranks: int, draw: bool, report: Callable[[str], None]
    ) -> dict[str, Any] | None:
        """Do what is left of this rank's share. Returns the manifest, or None while other ranks work."""
        plan = self._plan(extractor)
        self.out.mkdir(parents=True, exist_ok=True)
        with self._lock:
            if self._start(plan):
                return read_json(self._manifest)
            self._journal.refresh()
        pictures = list(self.pictures.items())
        share = range(rank, len(pictures), ranks)
        left = [number for number in share if number not in self._journal.entries]
        boxes = None if self._boxes is None else [self._boxes[pictures[number][0]] for number in left]
        results = extractor.stream((pictures[number][1] for number in left), boxes)
        interval = 0.1 if sys.stderr.isatty() else 30
        progress = tqdm(
            left,
            total=len(share),
            initial=len(share) - len(left),
            unit="picture",
            mininterval=interval,
            disable=rank > 0,
        )
        for number, result in zip(progress, results, strict=True):
            key, path = pictures[number]
            if isinstance(result, ValueError):
                report(str(result))
                self._journal.append(number, json.dumps(str(result)))
                continue
            if draw:
                drawn = self.out / _DRAWN / f"{key}.jpg"
                drawn.parent.mkdir(parents=True, exist_ok=True)
                result.draw(path).save(drawn, quality=90)
            self._journal.append(number, *_fields(result))
        with self._lock:
            if not self._start(plan):
                self._journal.refresh()
                if len(self._journal.entries) < len(pictures):
                    return None
                self._finish(plan)
            return read_json(self._manifest)

    def _plan(self, extractor: RegionExtractor) -> dict[str, Any]:
        """What must not change between the first row and the last."""
        listing = [(key, path.stat().st_size) for key, path in self.pictures.items()]
        return {
            "version": VERSION,
            "layout": self.layout,
            "captions": self.captions and self.captions.name,
            "pictures": hashlib.sha256(json.dumps(listing).encode()).hexdigest(),
            "boxes": self._boxes and fingerprint(x.tolist() for x in self._boxes.values()),
            "dtype": str(extractor.dtype).removeprefix("torch."),
            **extractor.identity(),
        }

    def _start(self, plan: dict[str, Any]) -> bool:
        """Whether the work is finished already. Refuses to mix with or overwrite anything else."""
        finished, begun = self._manifest.exists(), self._work / "plan.json"
        if finished or begun.exists():
            earlier = read_json(self._manifest if finished else begun)
            if changed := [name for name, value in plan.items() if earlier.get(name) != value]:
                raise ValueError(
                    f"{self.out} holds an extraction with other {' and '.join(changed)}: choose another "
                    f"--out or --name, or delete {'its files' if finished else self._work}"
                )
        elif taken := [name for name in self._file_names() if (self.out / name).exists()]:
            raise ValueError(f"{self.out / taken[0]} exists already: choose another --out or --name")
        else:
            with staged_folder(self._work) as stage:
                (stage / begun.name).write_text(json.dumps(plan))
        if finished:
            shutil.rmtree(self._work, ignore_errors=True)
            if lost := [name for name in self._file_names() if not (self.out / name).exists()]:
                raise ValueError(f"{self.out} has lost {lost[0]}: delete {self._manifest.name} and the rest")
        return finished

    def _file_names(self) -> tuple[str, str, str]:
        if self.layout == "caption":
            return f"{self.name}.feature.tsv", f"{self.name}.label.tsv", f"{self.name}.yaml"
        return "features.tsv", "predictions.tsv", "imageid2idx.json"

    def _finish(self, plan: dict[str, Any]) -> None:
        features, labels, index = self._file_names()
        rows: dict[str, Entry] = {}
        unreadable: dict[str, str] = {}

        def label_rows() -> Iterator[list[str]]:
            for number, key in enumerate(self.pictures):
                record, *found = (entry := self._journal.entries[number]).fields()
                if not found:
                    unreadable[key] = json.loads(record)
                    continue
                rows[key] = entry
                yield [key, json.dumps(json.loads(record)["objects"]) if self.layout == "caption" else record]

        def feature_rows() -> Iterator[list[str]]:
            for key, entry in rows.items():
                _, count, values = entry.fields()
                caption = f'{{"num_boxes": {count}, "features": "{values}"}}'
                yield [key, caption] if self.layout == "caption" else [key, count, values]

        stage = self._work / "files"  # here, so that what a kill leaves behind goes with the journal
        shutil.rmtree(stage, ignore_errors=True)
        write_tsv(stage / labels, label_rows())
        write_tsv(stage / features, feature_rows())
        if self.layout == "caption":
            table = {"feature": features, "label": labels}
            if self.captions is not None:
                table["caption"] = os.path.relpath(self.captions.resolve(), self.out.resolve())
            (stage / index).write_text(yaml.safe_dump(table))
        else:
            (stage / index).write_text(json.dumps({key: row for row, key in enumerate(rows)}))
        manifest = plan | {"rows": len(rows), "unreadable": unreadable}
        (stage / self._manifest.name).write_text(json.dumps(manifest, indent=1) + "\n")
        for path in sorted(stage.iterdir(), key=lambda path: path.name == self._manifest.name):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            path.replace(self.out / path.name)  # the manifest last: it says that the rest is whole
        shutil.rmtree(self._work)


def _fields(regions: Regions) -> tuple[str, int, str]:
    record = {"image_h": regions.size[1], "image_w": regions.size[0], "objects": regions.objects()}
    values = base64.b64encode(regions.features.numpy().astype("<f4").tobytes()).decode()
    return json.dumps(record), len(regions), values
