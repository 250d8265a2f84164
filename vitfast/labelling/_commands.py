"""From the options of `finetune`, `evaluate` and `predict` to their work. All is checked before it starts."""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

import vitfast
from vitfast.io import find_images, result_file
from vitfast.labelling._labeller import IMAGE_HEAD, TEXT_HEAD, HeldOut, Labeller, Labelling
from vitfast.labelling._labels import REGRESSION
from vitfast.labelling._loading import load_config, tokens_for
from vitfast.labelling._one_head import gives_one_answer
from vitfast.labelling._pictures import ImageFolder, Pictures
from vitfast.labelling._predictions import write_predictions
from vitfast.labelling._record import Training, read_record
from vitfast.labelling._sentences import Sentences
from vitfast.training import Run, Settings

_RECIPE = ("head", "image_size", "augment", "columns", "white")
_LENGTH_BEFORE_RECORDS = 128


class Commands:
    """A family says how its model is loaded.

    Attributes:
        begun: the folder of the run that is being resumed. That run keeps what it took from its model and
            its data when it began: its classes, its length and its image processor.
    """

    def __init__(self, args: Namespace) -> None:
        self.args = args
        resumes = getattr(args, "resume", False) and any(Path(args.out).glob("checkpoints/*.safetensors"))
        self.begun: str | None = args.out if resumes and Path(args.out, "config.json").exists() else None

    def load(self, to_train: bool) -> Labeller:
        raise NotImplementedError

    def finetune(self, settings: Settings) -> Labelling:
        args, is_folder = self.args, os.path.isdir(self.args.train)
        if is_folder and args.regression:
            raise ValueError(f"--regression needs a table, but {args.train} is a folder")
        if args.classes and (args.regression or not 2 <= len(set(args.classes)) == len(args.classes)):
            raise ValueError("--classes must be two or more different names, and excludes --regression")
        torch.manual_seed(settings.seed)
        self._open(to_train=True)
        labeller, head = self.labeller, self._head_for(args.train)
        if mixed := [path for path in args.eval if os.path.isdir(path) != is_folder]:
            raise ValueError(f"--train and --eval must both be folders or both be tables, but see {mixed[0]}")
        labeller.record.pop(head, None)
        classes = REGRESSION if args.regression else args.classes
        if self.begun:
            classes = classes or labeller.classes_in(load_config(self.begun), head)
            length = read_record(self.begun).get(head, Training()).max_length or _LENGTH_BEFORE_RECORDS
            labeller.record[head] = Training(max_length=length)
        data = self._labelled(args.train, head, classes, training=True)
        if (places := labeller.places_of(data.classes, head)) and not classes:
            data.move_classes(places)
        labeller.prepare_head(head, data.classes)
        _say(_description(data, is_kept=bool(places or self.begun)))

        options = {name: getattr(args, name) for name in _RECIPE}
        if isinstance(data, Sentences):
            options["max_length"] = length = data.tokens.max_length
            labeller.record[head] = Training(data.columns, length, data.spellings)
        else:
            labeller.record[head] = Training(white=args.white)
        return Labelling(labeller, head, data, self.held_out(args.eval), options)

    def evaluate(self, run: Run) -> dict[str, float]:
        self._open(to_train=False)
        sets = self.held_out(self.args.data)
        self._freeze(run)
        return self.labeller.evaluate(sets, run)

    def predict(self, run: Run) -> None:
        source, scores = self.args.data, self.args.scores
        with result_file(self.args.predictions, source) if run.rank == 0 else nullcontext() as out:
            self._open(to_train=False)
            head = self._head_for(source)
            classes = [self.training_of(head).spellings.get(name, name) for name in self._classes_of(head)]
            if scores and len(classes) == 1:
                warnings.warn("--scores has no effect: the model's prediction is a score", stacklevel=1)
            data: Pictures | Sentences
            if os.path.isdir(source):
                data = Pictures(find_images([source]), **self._picture_options(head))
            else:
                data = self._sentences(source, head, labelled=False)
            self._freeze(run)
            found = self.labeller.predict(HeldOut("", head, data), run, scores and len(classes) > 1)
            if out:
                write_predictions(out, found, classes, data, source)

    def held_out(self, paths: Sequence[str]) -> list[HeldOut]:
        names = [Path(path).stem for path in paths]
        names = [""] if len(paths) == 1 else names if len(set(names)) == len(names) else list(paths)
        return [
            HeldOut(name, head := self._head_for(path), self._labelled(path, head, self._classes_of(head)))
            for name, path in zip(names, paths, strict=True)
        ]

    def training_of(self, head: str) -> Training:
        return self.labeller.record.get(head, Training())

    def _open(self, to_train: bool) -> None:
        self.labeller = self.load(to_train)
        self.labeller.record = read_record(self.args.model)
        if not to_train and not gives_one_answer(config := self.labeller.model.config):
            raise ValueError(f"{self.args.model} is for {config.problem_type}, but a row takes one answer")

    def _freeze(self, run: Run) -> None:
        vitfast.freeze(self.labeller.model.to(run.device), precision=self.args.precision)

    def _head_for(self, path: str) -> str:
        if not os.path.exists(path):
            raise FileNotFoundError(f"{path}: no such file or folder")
        is_folder, record = os.path.isdir(path), self.labeller.record
        if (self.labeller.pixels if is_folder else self.labeller.tokenizer) is None:
            raise ValueError(f"{path}: this model needs {'a table' if is_folder else 'a folder of pictures'}")
        trained = [head for head, how in record.items() if (not how.max_length if is_folder else how.columns)]
        remembered = trained[-1] if trained and not hasattr(self.args, "train") else None
        return self.args.head or remembered or (IMAGE_HEAD if is_folder else TEXT_HEAD)

    def _classes_of(self, head: str) -> list[str]:
        if (classes := self.labeller.classes(head)) is None:
            raise ValueError(f"{self.args.model} has no head named {head!r}: fine-tune one, or give --head")
        return classes

    def _labelled(
        self, path: str, head: str, classes: Sequence[str] | None, training: bool = False
    ) -> ImageFolder | Sentences:
        if not os.path.isdir(path):
            return self._sentences(path, head, classes=classes)
        augment = training and self.args.augment
        return ImageFolder(
            path, classes=classes, training=training, augment=augment, **self._picture_options(head)
        )

    def _picture_options(self, head: str) -> dict[str, Any]:
        return {"pixels": self.labeller.pixels, "white": self.args.white or self.training_of(head).white}

    def _sentences(self, path: str, head: str, **options: Any) -> Sentences:
        labeller, how = self.labeller, self.training_of(head)
        tokens = tokens_for(labeller.model, labeller.tokenizer, self.args.max_length or how.max_length)
        data = Sentences(path, tokens, columns=self.args.columns, usual=how.columns, **options)
        if not how.columns and not hasattr(
            self.args, "train"
        ):  # nothing tells whether it is a model of pairs
            _say(f"{path}: reading the columns {', '.join(data.columns)}")
        return data


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr)


def _description(data: ImageFolder | Sentences, is_kept: bool) -> str:
    source = f", from the columns {', '.join(data.columns)}" if isinstance(data, Sentences) else ""
    head = "The head is kept" if is_kept else "The head is new"
    if len(data.classes) == 1:
        return f"Regression of {len(data)} examples{source}. {head}"
    listed = ", ".join(map(repr, data.classes[:20])) + (", ..." if data.classes[20:] else "")
    return (
        f"Classification of {len(data)} examples{source}, into {len(data.classes)} classes: {listed}. {head}"
    )
