"""From the options of `finetune`, `evaluate` and `predict` to their work. All is checked before it starts."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import vitfast
from vitfast.io import find_images, read_json, write_csv
from vitfast.labelling._labeller import (
    IMAGE_HEAD,
    RECORD_FILE,
    RECORD_VERSION,
    TEXT_HEAD,
    HeldOut,
    Labeller,
    Labelling,
)
from vitfast.labelling._labels import REGRESSION, parse
from vitfast.labelling._pictures import ImageFolder, Pictures
from vitfast.labelling._sentences import Sentences
from vitfast.training import Run, Settings

_USUAL_LENGTH = 128
_RECIPE = ("head", "image_size", "augment", "max_length", "columns")


class Commands:
    """A family says how its model is loaded."""

    def __init__(self, args: Namespace) -> None:
        self.args = args

    def load(self, to_train: bool) -> Labeller:
        raise NotImplementedError

    def finetune(self, settings: Settings) -> Labelling:
        args = self.args
        torch.manual_seed(settings.seed)
        self._open(to_train=True)
        labeller, head, is_folder = self.labeller, self._head_for(args.train), os.path.isdir(args.train)
        if is_folder and args.regression:
            raise ValueError(f"--regression needs a table, but {args.train} is a folder")
        if args.classes and (
            args.regression or not 2 <= len(set(map(parse, args.classes))) == len(args.classes)
        ):
            raise ValueError("--classes must be two or more different names, and excludes --regression")
        if mixed := [path for path in args.eval if os.path.isdir(path) != is_folder]:
            raise ValueError(f"--train and --eval must both be folders or both be tables, but see {mixed[0]}")
        labeller.record.pop(head, None)
        data = self._labelled(
            args.train, head, REGRESSION if args.regression else args.classes, training=True
        )
        if labeller.classes(head) != data.classes:
            labeller.add_head(head, data.classes)
        kept = ("columns", "max_length", "spellings")
        labeller.record[head] = {} if is_folder else {name: getattr(data, name) for name in kept}
        if os.environ.get("RANK", "0") == "0":
            print(_description(data), file=sys.stderr)
        options = {name: getattr(args, name) for name in _RECIPE}
        return Labelling(labeller, head, data, self.held_out(args.eval), options)

    def evaluate(self, run: Run) -> dict[str, float]:
        self._open(to_train=False)
        sets = self.held_out(self.args.data)
        self.freeze(run)
        return self.labeller.evaluate(sets, run)

    def predict(self, run: Run) -> None:
        path, out = self.args.data, Path(self.args.predictions)
        if out.is_dir() or (out.exists() and os.path.exists(path) and out.samefile(path)):
            raise ValueError(f"--out must be a file other than --data, not {out}")
        self._open(to_train=False)
        labeller, head = self.labeller, self._head_for(path)
        classes = self._classes_of(head)
        if os.path.isdir(path):
            data: Any = Pictures(find_images([path]), labeller.model.config, labeller.normalisation)
        else:
            data = self._sentences(path, head, labelled=False)
        out.parent.mkdir(parents=True, exist_ok=True)
        self.freeze(run)
        found = labeller.predict(HeldOut("", head, data), run)
        if len(classes) > 1:
            spellings = labeller.record.get(head, {}).get("spellings", {})
            names = [
                int(name) if re.fullmatch(r"-\d+", name) else spellings.get(name, name) for name in classes
            ]
            found = [names[index] for index in found]
        if run.rank == 0:
            write_csv(out, [("index", "prediction"), *enumerate(found)], "\t")

    def held_out(self, paths: Sequence[str]) -> list[HeldOut]:
        names = [Path(path).stem for path in paths]
        names = [""] if len(paths) == 1 else names if len(set(names)) == len(names) else list(paths)
        return [
            HeldOut(name, head := self._head_for(path), self._labelled(path, head, self._classes_of(head)))
            for name, path in zip(names, paths, strict=True)
        ]

    def freeze(self, run: Run) -> None:
        vitfast.freeze(self.labeller.model.to(run.device), precision=self.args.precision)

    def length(self, head: str) -> int:
        length = self.args.max_length or self.labeller.record.get(head, {}).get("max_length", _USUAL_LENGTH)
        check_length(length, self.labeller.model.config, "the model")
        return length

    def _open(self, to_train: bool) -> None:
        self.labeller = self.load(to_train)
        if (path := Path(self.args.model, RECORD_FILE)).exists():
            self.labeller.record = _read_record(path)

    def _head_for(self, path: str) -> str:
        if not os.path.exists(path):
            raise FileNotFoundError(f"{path}: no such file or folder")
        is_folder = os.path.isdir(path)
        if not (self.labeller.reads_pictures if is_folder else self.labeller.tokenizer is not None):
            raise ValueError(f"{path}: this model needs {'a table' if is_folder else 'a folder of pictures'}")
        trained = [head for head, how in self.labeller.record.items() if ("columns" not in how) == is_folder]
        remembered = trained[-1] if trained and not hasattr(self.args, "train") else None
        return self.args.head or remembered or (IMAGE_HEAD if is_folder else TEXT_HEAD)

    def _classes_of(self, head: str) -> list[str]:
        if (classes := self.labeller.classes(head)) is None:
            raise ValueError(f"{self.args.model} has no head named {head!r}: fine-tune one, or give --head")
        return classes

    def _labelled(self, path: str, head: str, classes: Sequence[str] | None, training: bool = False) -> Any:
        if not os.path.isdir(path):
            return self._sentences(path, head, classes=classes)
        config, augment = self.labeller.model.config, training and self.args.augment
        return ImageFolder(
            path, config, classes, self.labeller.normalisation, training=training, augment=augment
        )

    def _sentences(self, path: str, head: str, **options: Any) -> Sentences:
        usual, length = self.labeller.record.get(head, {}).get("columns", ()), self.length(head)
        return Sentences(
            path, self.labeller.tokenizer, length, columns=self.args.columns, usual=usual, **options
        )


def check_length(length: int, config: Any, owner: str) -> None:
    if length > config.max_position_embeddings:
        raise ValueError(
            f"--max-length is {length}, but {owner} has {config.max_position_embeddings} positions"
        )


def _read_record(path: Path) -> dict[str, Any]:
    match read_json(path):
        case {"version": version, "heads": dict(heads)} if version == RECORD_VERSION and all(
            map(_is_head, heads.values())
        ):
            return heads
    raise ValueError(f"{path} is damaged, or from a later vitfast: delete it, and give its options by hand")


def _is_head(how: Any) -> bool:
    match how:
        case {"columns": [str(), str()] | [str(), str(), str()], "max_length": int(), "spellings": dict()}:
            return True
    return how == {}


def _description(data: Any) -> str:
    source = f", from the columns {', '.join(data.columns)}" if isinstance(data, Sentences) else ""
    if len(data.classes) == 1:
        return f"Regression of {len(data)} examples{source}"
    listed = ", ".join(map(repr, data.classes[:20])) + (", ..." if data.classes[20:] else "")
    return f"Classification of {len(data)} examples{source}, into {len(data.classes)} classes: {listed}"
