"""A folder of pictures to Oscar's feature and label files.

Ranks never talk. Each journals its share, and whichever finds the journal complete writes the files.
"""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock
from tqdm import tqdm

from vitfast.io import find_images, read_json, staged_folder, write_tsv
from vitfast.training import fingerprint
from vitfast.vinvl._datasets import Dataset, is_dataset
from vitfast.vinvl._extractor import RegionExtractor
from vitfast.vinvl._given_boxes import read_boxes
from vitfast.vinvl._journal import Entry, Journal
from vitfast.vinvl._pictures import TsvPicture
from vitfast.vinvl._regions import Regions, to_fields

VERSION = 1
_DRAWN = "drawn"


def keyed_images(
    sources: Sequence[str | os.PathLike[str]], style: str, out: Path
) -> dict[str, Path | TsvPicture]:
    """Each picture of these files, folders and data sets, by its key."""
    pictures: dict[str, Path | TsvPicture] = {}
    for source in map(Path, sources):
        for key, picture in Dataset(source).pictures() if is_dataset(source) else _files(source, style, out):
            key = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in key).strip() or "_"
            if pictures.setdefault(key, picture) != picture:
                raise ValueError(f"{pictures[key]} and {picture} would share the key {key!r}; see --key")
    return pictures


def _files(source: Path, style: str, out: Path) -> Iterator[tuple[str, Path]]:
    """By `style`: the path below the given folder without its suffix, that with it, or its last number."""
    drawn = os.path.relpath((out / _DRAWN).resolve(), source.resolve())  # `out` may lie among the pictures
    for path in find_images([source]):
        name = Path(path.name) if path == source else path.relative_to(source)
        if name.is_relative_to(drawn):
            continue
        if style != "number":
            yield (name if style == "name" else name.with_suffix("")).as_posix(), path
        elif numbers := re.findall(r"[0-9]+", name.stem):
            yield str(int(numbers[-1])), path
        else:
            raise ValueError(f"{path}: --key number needs a number in every file name")


@dataclass
class Extraction:
    pictures: dict[str, Path | TsvPicture]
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
            if not (finished := self._start(plan, draw)):
                self._journal.refresh()
        if not finished:
            self._extract(extractor, rank, ranks, draw, report)
        elif rank == 0 and (manifest := read_json(self._manifest)).get("contents"):
            read = (picture for key, picture in self.pictures.items() if key not in manifest["unreadable"])
            if fingerprint(map(_content, read)) != manifest["contents"]:
                raise self._mismatch("pictures", "its files")
        with self._lock:
            if not self._start(plan):
                self._journal.refresh()
                if len(self._journal.entries) < len(self.pictures):
                    return None
                self._finish(plan)
            if draw:  # those of an earlier run, which did not draw
                stored = Regions.read(self.out / self._file_names()[0])
                for key in (key for key in stored if not os.path.lexists(self._drawing(key))):
                    self._draw(key, stored[key], extractor.white)
            return read_json(self._manifest)

    def _extract(
        self, extractor: RegionExtractor, rank: int, ranks: int, draw: bool, report: Callable[[str], None]
    ) -> None:
        pictures = list(self.pictures.items())
        share = range(rank, len(pictures), ranks)
        for number in filter(self._journal.entries.__contains__, share):
            if self._journal.entries[number].fields()[3:] not in ([], [_content(pictures[number][1])]):
                raise self._mismatch(f"pictures ({pictures[number][1]} has changed)", self._work)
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
            if isinstance(result, ValueError):
                report(str(result))
                self._journal.append(number, json.dumps(str(result)))
                continue
            self._journal.append(number, *to_fields(result), _content(pictures[number][1]))
            if draw:
                self._draw(pictures[number][0], result, extractor.white)

    def _drawing(self, key: str) -> Path:
        """A data set's keys are any text, and must not lead out of the folder."""
        parts = (part if part.strip(".") else f"%{part}" for part in key.split("/"))
        return self.out / _DRAWN / f"{'/'.join(parts)}.jpg"

    def _draw(self, key: str, regions: Regions, white: float | None) -> None:
        with staged_folder((path := self._drawing(key)).parent, replace=False) as stage:
            regions.draw(self.pictures[key], white).save(stage / path.name, "JPEG", quality=90)

    def _plan(self, extractor: RegionExtractor) -> dict[str, Any]:
        """What must not change between the first row and the last."""
        listing = [(key, _size(picture)) for key, picture in self.pictures.items()]
        return {
            "version": VERSION,
            "layout": self.layout,
            "captions": self.captions and self.captions.name,
            "pictures": hashlib.sha256(json.dumps(listing).encode()).hexdigest(),
            "boxes": self._boxes and fingerprint(x.tolist() for x in self._boxes.values()),
            "dtype": extractor.arithmetic,
            "white": extractor.white,
            "network": fingerprint(extractor.model),
            **extractor.identity(),
        }

    def _start(self, plan: dict[str, Any], draw: bool = False) -> bool:
        """Whether the work is finished already. Refuses to mix with or overwrite anything else."""
        finished, begun = self._manifest.exists(), self._work / "plan.json"
        if finished or begun.exists():
            earlier = read_json(self._manifest if finished else begun)
            earlier.setdefault("network", plan["network"])  # which a manifest may lack
            if changed := [name for name, value in plan.items() if earlier.get(name) != value]:
                raise self._mismatch(" and ".join(changed), "its files" if finished else self._work)
        else:
            names = self._file_names()
            indices = [name.removesuffix("tsv") + "lineidx" for name in names[:2]]
            _refuse_taken(self.out / name for name in (*names, *indices))
            _refuse_taken(map(self._drawing, self.pictures if draw else ()))
            with staged_folder(self._work) as stage:
                (stage / begun.name).write_text(json.dumps(plan))
        if finished:
            shutil.rmtree(self._work, ignore_errors=True)
            if lost := [name for name in self._file_names() if not (self.out / name).exists()]:
                raise ValueError(f"{self.out} has lost {lost[0]}: delete {self._manifest.name} and the rest")
        return finished

    def _mismatch(self, what: str, obstacle: object) -> ValueError:
        return ValueError(
            f"{self.out} holds an extraction with other {what}: choose another --out or --name, "
            f"or delete {obstacle}"
        )

    def _file_names(self) -> tuple[str, str, str]:
        if self.layout == "caption":
            return f"{self.name}.feature.tsv", f"{self.name}.label.tsv", f"{self.name}.yaml"
        return "features.tsv", "predictions.tsv", "imageid2idx.json"

    def _finish(self, plan: dict[str, Any]) -> None:
        """A file leaves the stage once, so a name that is taken is never this extraction's own."""
        stage = self._work / "whole"  # here, so that what a kill leaves behind goes with the journal
        if not stage.exists():
            shutil.rmtree(unfinished := self._work / "files", ignore_errors=True)
            self._write(unfinished, plan)
            unfinished.rename(stage)
        paths = sorted(stage.iterdir(), key=lambda path: path.name == self._manifest.name)
        _refuse_taken((self.out / path.name for path in paths), "move it away, and run this again")
        for path in paths:
            path.rename(self.out / path.name)  # the manifest last: it says that the rest is whole
        shutil.rmtree(self._work)

    def _write(self, stage: Path, plan: dict[str, Any]) -> None:
        features, labels, index = self._file_names()
        rows: dict[str, Entry] = {}
        unreadable: dict[str, str] = {}
        contents: list[str] = []

        def label_rows() -> Iterator[list[str]]:
            for number, key in enumerate(self.pictures):
                record, *found = (entry := self._journal.entries[number]).fields()
                if not found:
                    unreadable[key] = json.loads(record)
                    continue
                rows[key] = entry
                contents.extend(found[2:])
                yield [key, json.dumps(json.loads(record)["objects"]) if self.layout == "caption" else record]

        def feature_rows() -> Iterator[list[str]]:
            for key, entry in rows.items():
                count, values = entry.fields()[1:3]
                caption = f'{{"num_boxes": {count}, "features": "{values}"}}'
                yield [key, caption] if self.layout == "caption" else [key, count, values]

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
        manifest["contents"] = fingerprint(iter(contents)) if len(contents) == len(rows) else None
        (stage / self._manifest.name).write_text(json.dumps(manifest, indent=1) + "\n")
        for path in stage.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _size(picture: Path | TsvPicture) -> int | list[int]:
    if isinstance(picture, Path):
        return picture.stat().st_size
    return [picture.file.path.stat().st_size, picture.row]


def _content(picture: Path | TsvPicture) -> str:
    """Sizes tell other pictures at once, but not always: all bitmaps of one shape have the same."""
    with suppress(OSError, ValueError):
        return hashlib.sha256(picture.read_bytes()).hexdigest()
    return "unreadable"


def _refuse_taken(paths: Iterable[Path], advice: str = "choose another --out") -> None:
    if taken := next(filter(os.path.lexists, paths), None):
        raise ValueError(f"{taken} exists already: {advice}")
