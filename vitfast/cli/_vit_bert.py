"""`vitfast vit-bert`: pre-train on unpaired images and text, fine-tune, and evaluate."""

import argparse
import json
from argparse import BooleanOptionalAction
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from vitfast.cli._options import positive
from vitfast.cli._training import add_evaluation_options, add_training_options, settings_from
from vitfast.training import Run, train

_LABELLED = "a folder with a folder of pictures for each class, or a table (TSV, CSV or JSON Lines)"
_TEXT = "UTF-8 text files, or folders of .txt files"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("vit-bert", help="train one encoder for images and for text")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_pretrain(actions.add_parser("pretrain", help="learn from labelled images and plain text, unpaired"))
    _add_finetune(actions.add_parser("finetune", help="learn to classify images, or to label sentences"))
    _add_evaluate(actions.add_parser("evaluate", help="score a model on held-out data"))


def _add_pretrain(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=partial(_train, "pretraining"))
    data = parser.add_argument_group("data")
    _option(
        data, "--images", "a folder with a folder of pictures for each class", metavar="DIR", required=True
    )
    _option(data, "--text", _TEXT, nargs="+", metavar="PATH", required=True)
    _option(data, "--eval-images", "held-out pictures", metavar="DIR")
    _option(data, "--eval-text", "held-out text", nargs="+", metavar="PATH")
    _option(data, "--text-batch-size", "texts a step, if not as many as pictures", type=positive, metavar="N")
    _option(data, "--next-sentence", "also predict whether two texts are adjacent", action="store_true")
    _option(data, "--only", "learn from one kind alone, as a baseline", choices=["images", "text"])
    _add_augment(data)
    _add_length(data, masked=True)

    model = parser.add_argument_group("model")
    _option(model, "--bert", "the BERT to start from", "google-bert/bert-base-uncased", metavar="NAME")
    _option(model, "--norm", "normalise before or after each sublayer", "pre", choices=["pre", "post"])
    _option(model, "--image-size", "side of a picture, in pixels", 224, type=positive, metavar="N")
    _option(model, "--patch-size", "side of a patch, in pixels", 16, type=positive, metavar="N")
    _option(model, "--channels", "1 for grey, 3 for colour", 3, type=int, choices=[1, 3])
    _option(model, "--dropout", "dropout rate, if not the BERT's", type=float, metavar="X")

    teachers = parser.add_argument_group("distillation")
    _option(teachers, "--image-teacher", "a ViT with the pictures' classes", metavar="NAME")
    _option(teachers, "--text-teacher", "a BERT with the vocabulary of --bert", metavar="NAME")
    _option(teachers, "--alpha", "the teacher's share of the loss", 0.5, type=float, metavar="X")
    _option(teachers, "--temperature", "divides both logits in the KL", 1.0, type=float, metavar="X")
    _option(teachers, "--scale-kl", "multiply the KL by the temperature squared", action="store_true")

    mask = parser.add_argument_group("gradient masking")
    _option(mask, "--masking", "without it, the two gradients are summed", True, action=BooleanOptionalAction)
    _option(
        mask, "--beta", "the encoder's share that learns from images in the end", 0.5, type=float, metavar="X"
    )
    _option(mask, "--delta", "the share that each update hands over", 0.1, type=float, metavar="X")
    _option(mask, "--interval", "steps between updates", 1000, type=positive, metavar="N")
    _option(
        mask, "--scope", "rank over the encoder, or in each tensor", "global", choices=["global", "tensor"]
    )
    add_training_options(parser, steps=100_000, batch_size=64)


def _add_finetune(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=partial(_train, "fine_tuning"))
    _add_model(parser)
    _option(parser, "--train", _LABELLED, metavar="PATH", required=True)
    _option(parser, "--eval", "held-out data of the same kind", [], nargs="+", metavar="PATH")
    _option(parser, "--regression", "take whole-number labels as scores too", action="store_true")
    _option(parser, "--image-size", "side of a picture, if not the model's", type=positive, metavar="N")
    _add_augment(parser)
    _add_length(parser, masked=False)
    add_training_options(parser, epochs=3, lr=3e-5)


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_evaluate)
    _add_model(parser)
    _option(parser, "--data", _LABELLED, [], nargs="+", metavar="PATH")
    _option(parser, "--text", f"for masked-token accuracy: {_TEXT}", nargs="+", metavar="PATH")
    _add_length(parser, masked=True)
    add_evaluation_options(parser)


def _add_model(parser: argparse.ArgumentParser) -> None:
    _option(parser, "--model", "a ViT-BERT's folder or Hugging Face name", metavar="NAME", required=True)
    _option(
        parser,
        "--head",
        "the task head's name, if not image for a folder and text for a table",
        metavar="NAME",
    )
    _option(
        parser,
        "--columns",
        "a table's one or two texts and its label, if not GLUE's",
        nargs="+",
        metavar="NAME",
    )


def _add_augment(group: Any) -> None:
    _option(group, "--augment", "crop and mirror pictures at random", True, action=BooleanOptionalAction)


def _add_length(group: Any, masked: bool) -> None:
    _option(group, "--max-length", "tokens in a text", 128, type=positive, metavar="N")
    if masked:
        _option(group, "--mask-rate", "the share of tokens to predict", 0.15, type=float, metavar="X")


def _option(group: Any, flag: str, text: str, default: Any = None, **details: Any) -> None:
    if default is not None:
        details["default"] = default
    group.add_argument(flag, help=f"{text} (default: {default})" if default else text, **details)


@contextmanager
def _commands() -> Iterator[Any]:
    """transformers is kept quiet: it lists weights that we do not need, and any that we miss is an error."""
    from transformers import logging

    from vitfast.vit_bert import _commands

    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield _commands


def _train(task: str, args: argparse.Namespace) -> None:
    run = Run(settings := settings_from(args))
    with _commands() as commands:
        _show(train(getattr(commands, task)(args, settings), settings), run)


def _evaluate(args: argparse.Namespace) -> None:
    if not args.data and not args.text:
        raise ValueError("give --data, --text or both")
    run = Run(settings_from(args))
    with _commands() as commands:
        _show(commands.evaluation(args, run), run)


def _show(metrics: dict[str, float], run: Run) -> None:
    if metrics and run.rank == 0:
        print(json.dumps(metrics, indent=2))
