"""From the options of `finetune`, `evaluate` and `predict` to their work. All is checked before it starts."""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch

import vitfast
from vitfast.io import find_images
from vitfast.labelling._examples import Labelling
from vitfast.labelling._labeller import IMAGE_HEAD, TEXT_HEAD, Labeller
from vitfast.labelling._labels import REGRESSION
from vitfast.labelling._loading import tokens_for
from vitfast.labelling._one_head import gives_one_answer
from vitfast.labelling._pictures import ImageFolder, Pictures
from vitfast.labelling._pixels import Pixels
from vitfast.labelling._predictions import write_predictions
from vitfast.labelling._record import HeadRecord, read_record
from vitfast.labelling._sentences import Sentences
from vitfast.training import HeldOut, Run, evaluate, predictions_file, stored_recipe

_RECIPE = ("head", "image_size", "augment", "columns", "white")


class Commands:
    """A family says how its model is loaded.

    Attributes:
        begun: the recipe of the run that is being resumed, or nothing. That run keeps what it took from its
            model and its data when it began: its classes, its length and its image processor.
    """

    def __init__(self, args: Namespace, run: Run) -> None:
        self.args, self.run = args, run
        self.begun = stored_recipe(args.out) if run.settings.resume else {}

    def load(self, to_train: bool) -> Labeller:
        raise NotImplementedError

    def finetune(self) -> Labelling:
        args, is_folder = self.args, os.path.isdir(self.args.train)
        if is_folder and args.regression:
            raise ValueError(f"--regression needs a table, but {args.train} is a folder")
        if args.classes and (args.regression or not 2 <= len(set(args.classes)) == len(args.classes)):
            raise ValueError("--classes must be two or more different names, and excludes --regression")
        torch.manual_seed(self.run.settings.seed)
        self._open(to_train=True)
        labeller, head = self.labeller, self._head_for(args.train)
        if mixed := [path for path in args.eval if os.path.isdir(path) != is_folder]:
            raise ValueError(f"--train and --eval must both be folders or both be tables, but see {mixed[0]}")
        labeller.record.pop(head, None)
        classes = REGRESSION if args.regression else args.classes
        if self.begun:
            classes = classes or self.begun.get("the classes")
            labeller.record[head] = HeadRecord(max_length=self.begun.get("max_length"))
        data = self._labelled(args.train, head, classes, training=True)
        if (places := labeller.places_of(data.classes, head)) and not classes:
            data.move_classes(places)
        labeller.prepare_head(head, data.classes)
        self._say(_description(data, is_kept=bool(places or self.begun)))

        options = {name: getattr(args, name) for name in _RECIPE}
        if isinstance(data, Sentences):
            options["max_length"] = length = data.tokens.max_length
            labeller.record[head] = HeadRecord(data.columns, length, data.spellings)
        else:
            labeller.record[head] = HeadRecord(white=args.white)
        return Labelling(labeller, data, self.held_out(args.eval), options)

    def evaluate(self) -> dict[str, float]:
        self._open(to_train=False)
        held_out = self.held_out(self.args.data)
        self._freeze()
        return evaluate(self.labeller, held_out, self.run)

    def predict(self) -> None:
        args, source = self.args, self.args.data
        with predictions_file(self.run, args.predictions, args.model, source) as out:
            self._open(to_train=False)
            head = self._head_for(source)
            classes = [self.record_of(head).spellings.get(name, name) for name in self._classes_of(head)]
            if args.scores and len(classes) == 1:
                warnings.warn("--scores has no effect: the model's prediction is a score", stacklevel=1)
            data: Pictures | Sentences
            if os.path.isdir(source):
                data = Pictures(find_images([source]), self._pixels(), head=head, white=self._white(head))
            else:
                data = self._sentences(source, head, labelled=False)
            self._freeze()
            found = data.predict(self.labeller, self.run, probabilities=args.scores and len(classes) > 1)
            if out:
                write_predictions(out, found, classes, data, source)

    def held_out(self, paths: Sequence[str]) -> list[HeldOut]:
        names = [Path(path).stem for path in paths]
        names = [""] if len(paths) == 1 else names if len(set(names)) == len(names) else list(paths)
        return [
            HeldOut(self._labelled(path, head := self._head_for(path), self._classes_of(head)), name)
            for name, path in zip(names, paths, strict=True)
        ]

    def record_of(self, head: str) -> HeadRecord:
        return self.labeller.record.get(head, HeadRecord())

    def _open(self, to_train: bool) -> None:
        self.labeller, self._is_training = self.load(to_train), to_train
        self.labeller.record = read_record(self.args.model)
        if not to_train and not gives_one_answer(config := self.labeller.model.config):
            raise ValueError(f"{self.args.model} is for {config.problem_type}, but a row takes one answer")

    def _freeze(self) -> None:
        vitfast.freeze(self.labeller.model.to(self.run.device), precision=self.args.precision)

    def _head_for(self, path: str) -> str:
        if not os.path.exists(path):
            raise FileNotFoundError(f"{path}: no such file or folder")
        is_folder, record = os.path.isdir(path), self.labeller.record
        if (self.labeller.pixels if is_folder else self.labeller.tokenizer) is None:
            raise ValueError(f"{path}: this model needs {'a table' if is_folder else 'a folder of pictures'}")
        trained = [head for head, how in record.items() if (not how.max_length if is_folder else how.columns)]
        remembered = trained[-1] if trained and not self._is_training else None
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
        options = {
            "white": self._white(head),
            "training": training,
            "augment": training and self.args.augment,
        }
        return ImageFolder(path, self._pixels(), classes, head=head, **options)

    def _pixels(self) -> Pixels:
        assert self.labeller.pixels is not None  # or `_head_for` has refused the folder
        return self.labeller.pixels

    def _white(self, head: str) -> float | None:
        return self.args.white or self.record_of(head).white

    def _sentences(
        self, path: str, head: str, classes: Sequence[str] | None = None, labelled: bool = True
    ) -> Sentences:
        args, labeller, how = self.args, self.labeller, self.record_of(head)
        tokens = tokens_for(labeller.model, labeller.tokenizer, args.max_length or how.max_length)
        data = Sentences(path, tokens, classes, args.columns, head=head, usual=how.columns, labelled=labelled)
        if not how.columns and not self._is_training:  # nothing tells whether it is a model of pairs
            self._say(f"{path}: reading {data.kind}")
        return data

    def _say(self, text: str) -> None:
        if self.run.rank == 0:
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
