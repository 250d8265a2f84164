"""`vitfast vit-bert`: pre-train on unpaired images and text, fine-tune, evaluate and predict."""

import argparse
from argparse import BooleanOptionalAction
from functools import partial

from vitfast.cli._labelling import PICTURES, Family, add_augment, add_labelling, option, run
from vitfast.cli._options import Subcommands, add_white_option
from vitfast.cli._training import add_training_options
from vitfast.io import BATCH, COUNT, MODEL_LIMITS, PIXELS, SHARE, TOKENS

VIT_BERT = Family("vitfast.vit_bert", "a ViT-BERT", pictures=True, text=True)
_TEXT = "UTF-8 text files, or folders of .txt files"
_MASK_RATE = "the share of tokens to predict"


def add_command(commands: Subcommands) -> None:
    parser = commands.add_parser("vit-bert", help="train one encoder for images and for text")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_pretrain(actions.add_parser("pretrain", help="learn from labelled images and plain text, unpaired"))
    evaluate = add_labelling(actions, VIT_BERT)["evaluate"]
    option(evaluate, "--text", f"for masked-token accuracy: {_TEXT}", nargs="+", metavar="PATH")
    option(evaluate, "--mask-rate", f"{_MASK_RATE} (default: as in pre-training)", type=float, metavar="X")


def _add_pretrain(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=partial(run, VIT_BERT, "pretrain"))
    data = parser.add_argument_group("data")
    option(data, "--images", PICTURES, metavar="DIR", required=True)
    option(data, "--text", _TEXT, nargs="+", metavar="PATH", required=True)
    option(data, "--eval-images", "held-out pictures", metavar="DIR")
    option(data, "--eval-text", "held-out text", nargs="+", metavar="PATH")
    option(data, "--text-batch-size", "texts a step, if not as many as pictures", type=BATCH, metavar="N")
    option(data, "--next-sentence", "also predict whether two texts are adjacent", action="store_true")
    option(data, "--only", "learn from one kind alone, as a baseline", choices=["images", "text"])
    add_augment(data)
    add_white_option(data)
    option(data, "--max-length", "tokens in a text", 128, type=TOKENS, metavar="N")
    option(data, "--mask-rate", _MASK_RATE, 0.15, type=float, metavar="X")

    model = parser.add_argument_group("model")
    option(model, "--bert", "the BERT to start from", "google-bert/bert-base-uncased", metavar="NAME")
    option(model, "--norm", "normalise before or after each sublayer", "pre", choices=["pre", "post"])
    option(model, "--image-size", "side of a picture, in pixels", 224, type=PIXELS, metavar="N")
    option(
        model, "--patch-size", "side of a patch, in pixels", 16, type=MODEL_LIMITS["patch_size"], metavar="N"
    )
    option(model, "--channels", "1 for grey, 3 for colour", 3, type=int, choices=[1, 3])
    option(model, "--dropout", "dropout rate, if not the BERT's", type=SHARE, metavar="X")

    teachers = parser.add_argument_group("distillation")
    option(teachers, "--image-teacher", "a ViT with the pictures' classes", metavar="NAME")
    option(teachers, "--text-teacher", "a BERT with the vocabulary of --bert", metavar="NAME")
    option(teachers, "--alpha", "the teacher's share of the loss", 0.5, type=float, metavar="X")
    option(teachers, "--temperature", "divides both logits in the KL", 1.0, type=float, metavar="X")
    option(teachers, "--scale-kl", "multiply the KL by the temperature squared", action="store_true")

    mask = parser.add_argument_group("gradient masking")
    option(mask, "--masking", "without it, the two gradients are summed", True, action=BooleanOptionalAction)
    option(
        mask, "--beta", "the encoder's share that learns from images in the end", 0.5, type=float, metavar="X"
    )
    option(mask, "--delta", "the share that each update hands over", 0.1, type=float, metavar="X")
    option(mask, "--interval", "steps between updates", 1000, type=COUNT, metavar="N")
    option(
        mask, "--scope", "rank over the encoder, or in each tensor", "global", choices=["global", "tensor"]
    )
    add_training_options(parser, steps=100_000, batch_size=64)
