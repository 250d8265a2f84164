"""The options that every training and evaluation command shares."""

import argparse
import dataclasses
import os
import warnings

from vitfast.cli._config import add_config_option
from vitfast.cli._no_effect import warn_of_no_effect
from vitfast.cli._options import OptionGroup, add_device_options
from vitfast.io import limits_of
from vitfast.training import Settings, check_out

_OPTIONS = {
    "steps": "optimizer steps; wins over --epochs",
    "epochs": "passes over the data",
    "batch_size": "examples a step, over all ranks and accumulated passes",
    "accumulate": "passes that each rank splits its share of a batch into",
    "lr": "peak learning rate",
    "weight_decay": "weight decay",
    "warmup": "warm-up steps; below 1, a share of all steps",
    "clip": "largest gradient norm; 0 for no limit",
    "seed": "seed of new weights, the data's order and dropout",
    "workers": "data-loading processes of each rank",
    "save_every": "steps between checkpoints",
    "keep": "checkpoints to keep",
    "eval_every": "steps between evaluations; 0 for the end only",
    "log_every": "steps between TensorBoard points",
    "timeout": "seconds that a rank waits for the others",
}


def add_training_options(parser: argparse.ArgumentParser, **defaults: float | None) -> None:
    """`defaults` replace those of `Settings`. One that is None is left for `settings_from` to fill."""
    group = parser.add_argument_group("training")
    group.add_argument("--out", required=True, metavar="DIR", help="for the model, checkpoints and logs")
    group.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --out")
    _add(parser, group, list(_OPTIONS), defaults)


def add_evaluation_options(parser: argparse.ArgumentParser, **defaults: float | None) -> None:
    _add(parser, parser, ["batch_size", "workers", "timeout"], defaults)


def settings_from(args: argparse.Namespace, **recipe: float) -> Settings:
    """The parsed options, with `recipe` for those that are None. `--epochs` wins over a recipe's steps."""
    names = (field.name for field in dataclasses.fields(Settings))
    given = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    defaults = {**getattr(args, "default_length", {}), **recipe}
    if "out" in given and given.get("epochs") == 0 and "steps" not in given:
        warnings.warn("--epochs 0 only evaluates, and saves no model", stacklevel=1)
    if "epochs" in given:
        defaults.pop("steps", None)
    if os.environ.get("RANK", "0") == "0":
        warn_of_no_effect(args)
        if "out" in given:
            check_out(given["out"], args.resume)
    return Settings(**defaults | given)


def _add(
    parser: argparse.ArgumentParser,
    group: OptionGroup,
    names: list[str],
    defaults: dict[str, float | None],
) -> None:
    length = {name: defaults[name] for name in ("steps", "epochs") if defaults.get(name) is not None}
    parser.set_defaults(default_length=length)
    for name in names:
        kind, text = limits_of(Settings)[name], _OPTIONS[name]
        default = defaults.get(name, None if name == "epochs" and length else getattr(Settings, name))
        group.add_argument(
            "--" + name.replace("_", "-"),
            type=kind,
            default=None if name in ("steps", "epochs") else default,
            metavar="N",
            help=text if default is None else f"{text} (default: {default})",
        )
    add_device_options(parser)
    add_config_option(parser)
