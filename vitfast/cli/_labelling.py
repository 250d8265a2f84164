"""`finetune`, `evaluate` and `predict`, as `vitfast vit`, `bert` and `vit-bert` share them."""

import argparse
import importlib
import json
from functools import partial
from typing import Any, NamedTuple

from vitfast.cli._options import add_precision_option, add_white_option, precision_from
from vitfast.cli._options import quiet as _quiet
from vitfast.cli._training import add_evaluation_options, add_training_options, settings_from
from vitfast.io import PIXELS, TOKENS
from vitfast.training import Run, train

PICTURES, TABLE = (
    "a folder with a folder of pictures for each class",
    "a table (TSV, CSV, JSON or JSON Lines)",
)


class Family(NamedTuple):
    package: str  # which offers its `Commands`
    name: str
    pictures: bool
    text: bool

    @property
    def data(self) -> str:
        return ", or ".join([PICTURES] * self.pictures + [TABLE] * self.text)


def add_labelling(actions: Any, family: Family) -> dict[str, argparse.ArgumentParser]:
    summaries = {
        "finetune": "learn classes, or scores",
        "evaluate": "score a model on held-out data",
        "predict": "label data that has no labels",
    }
    parsers = {name: actions.add_parser(name, help=summary) for name, summary in summaries.items()}
    for name, parser in parsers.items():
        parser.set_defaults(run=partial(run, family, name), head=None, columns=None, max_length=None)
        parser.set_defaults(image_size=None, augment=False, regression=False, classes=None, white=None)
        add_model(parser, family)
        if family.pictures and family.text:
            option(
                parser,
                "--head",
                "the task head's name (default: the last trained, or image or text)",
                metavar="NAME",
            )
        if family.text:
            option(
                parser,
                "--columns",
                "a table's one or two texts and its label, if not GLUE's",
                nargs="+",
                metavar="NAME",
            )
            usual = "the model's own" if name == "finetune" else "as in training, or the model's own"
            option(parser, "--max-length", f"tokens in a text (default: {usual})", type=TOKENS, metavar="N")

    finetune, evaluate, predict = parsers.values()
    add_data(finetune, family, family.data)
    option(finetune, "--classes", "the classes, in order, if not those found", nargs="+", metavar="NAME")
    if family.text:
        option(finetune, "--regression", "take whole-number labels as scores too", action="store_true")
    add_training_options(finetune, epochs=3, lr=3e-5)

    is_needed = not (family.pictures and family.text)  # ViT-BERT may be given --text instead
    option(evaluate, "--data", family.data, [], nargs="+", metavar="PATH", required=is_needed)
    unlabelled = " or ".join(["a folder of pictures"] * family.pictures + [TABLE] * family.text)
    option(predict, "--data", unlabelled, metavar="PATH", required=True)
    option(
        predict,
        "--out",
        "the TSV or .csv to write, with GLUE's columns first",
        dest="predictions",
        metavar="FILE",
        required=True,
    )
    option(predict, "--scores", "add each class's probability", action="store_true")
    for parser in (evaluate, predict):
        add_precision_option(parser)
        add_evaluation_options(parser)
    return parsers


def add_model(parser: argparse.ArgumentParser, family: Family) -> None:
    option(parser, "--model", f"a {family.name}'s folder or Hugging Face name", metavar="NAME", required=True)
    if family.pictures:
        add_white_option(parser)


def add_data(parser: argparse.ArgumentParser, family: Family, kind: str) -> None:
    option(parser, "--train", kind, metavar="PATH", required=True)
    option(parser, "--eval", "held-out data of the same kind", [], nargs="+", metavar="PATH")
    if family.pictures:
        option(parser, "--image-size", "side of a picture, if not the model's", type=PIXELS, metavar="N")
        add_augment(parser)


def add_augment(group: Any) -> None:
    option(
        group, "--augment", "crop and mirror pictures at random", True, action=argparse.BooleanOptionalAction
    )


def option(group: Any, flag: str, text: str, default: Any = None, **details: Any) -> None:
    if default is not None:
        details["default"] = default
    group.add_argument(flag, help=f"{text} (default: {default})" if default else text, **details)


def run(family: Family, action: str, args: argparse.Namespace) -> None:
    process = Run(settings := settings_from(args))
    args.precision = precision_from(args)
    with _quiet():
        work = getattr(importlib.import_module(family.package).Commands(args), action)
        metrics = train(work(settings), settings) if action in ("pretrain", "finetune") else work(process)
    if metrics and process.rank == 0:
        print(json.dumps(metrics, indent=2))
