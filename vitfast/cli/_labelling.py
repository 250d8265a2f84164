"""`finetune`, `evaluate` and `predict`, as `vitfast vit`, `bert` and `vit-bert` share them."""

import argparse
import importlib
import json
from functools import partial
from typing import Any, NamedTuple

from vitfast.cli._options import (
    OptionGroup,
    Subcommands,
    add_precision_option,
    add_white_option,
    precision_from,
    quiet,
)
from vitfast.cli._training import add_evaluation_options, add_training_options, settings_from
from vitfast.io import PIXELS, TOKENS
from vitfast.training import Run, train

PICTURES = "a folder with a folder of pictures for each class"
TABLE = "a table (TSV, CSV, JSON or JSON Lines)"


class Family(NamedTuple):
    package: str  # which offers its `Commands`
    models: str  # which it takes, for the help
    pictures: bool
    text: bool

    @property
    def data(self) -> str:
        return ", or ".join([PICTURES] * self.pictures + [TABLE] * self.text)


def add_labelling(actions: Subcommands, family: Family) -> dict[str, argparse.ArgumentParser]:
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
            text = "the task head's name (default: the last trained, or image or text)"
            option(parser, "--head", text, metavar="NAME")
        if family.text:
            text = f"a table's one or two texts{' and its label' * (name != 'predict')}, if not GLUE's"
            option(parser, "--columns", text, nargs="+", metavar="NAME")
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
    text = "the TSV or .csv to write, with GLUE's columns first"
    option(predict, "--out", text, dest="predictions", metavar="FILE", required=True)
    option(predict, "--scores", "add each class's probability", action="store_true")
    for parser in (evaluate, predict):
        add_precision_option(parser)
        add_evaluation_options(parser)
    return parsers


def add_model(parser: argparse.ArgumentParser, family: Family) -> None:
    option(
        parser, "--model", f"a folder or Hugging Face name, of {family.models}", metavar="NAME", required=True
    )
    if family.pictures:
        add_white_option(parser)


def add_data(parser: argparse.ArgumentParser, family: Family, kind: str) -> None:
    option(parser, "--train", kind, metavar="PATH", required=True)
    option(parser, "--eval", "held-out data of the same kind", [], nargs="+", metavar="PATH")
    if family.pictures:
        option(parser, "--image-size", "side of a picture, if not the model's", type=PIXELS, metavar="N")
        add_augment(parser)


def add_augment(group: OptionGroup) -> None:
    option(
        group, "--augment", "crop and mirror pictures at random", True, action=argparse.BooleanOptionalAction
    )


def option(group: OptionGroup, flag: str, text: str, default: object = None, **details: Any) -> None:
    if default is not None:
        details["default"] = default
    group.add_argument(flag, help=f"{text} (default: {default})" if default else text, **details)


def run(family: Family, action: str, args: argparse.Namespace) -> None:
    process = Run(settings_from(args))
    args.precision = precision_from(args)
    with quiet():
        work = getattr(importlib.import_module(family.package).Commands(args, process), action)
        metrics = train(work(), process.settings) if action in ("pretrain", "finetune") else work()
    if metrics and process.rank == 0:
        print(json.dumps(metrics, indent=2))
