"""`vitfast vinvl`: merge annotation files into a corpus, train the detector on it, and score it."""

import argparse
import json
import os
import sys
from typing import TYPE_CHECKING, Any

from vitfast.cli._detector_options import add_set_option
from vitfast.cli._no_effect import warn_of_no_effect
from vitfast.cli._options import (
    Subcommands,
    add_device_options,
    add_precision_option,
    add_white_option,
    positive,
    precision_from,
    printable,
)
from vitfast.cli._training import add_training_options, settings_from
from vitfast.io import COUNT, WORKERS, check_vacant
from vitfast.training import Run, Settings, stored_recipe, train

if TYPE_CHECKING:
    from vitfast.vinvl import AttrRCNN, Evaluation

_FROM_SOLVER = (
    "steps",
    "epochs",
    "batch_size",
    "lr",
    "weight_decay",
    "warmup",
    "clip",
    "save_every",
    "eval_every",
)


def add_command(commands: Subcommands) -> None:
    parser = commands.add_parser("vinvl", help="train and score the object and attribute detector")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_merge(actions.add_parser("merge", help="build a corpus and vocabulary from annotation files"))
    _add_train(actions.add_parser("train", help="detection pre-training, or attribute fine-tuning"))
    _add_evaluate(actions.add_parser("evaluate", help="score detection, localisation and attributes"))


def _add_aliases(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--aliases", metavar="FILE", help="the names of one class on each line")


def _add_merge(parser: argparse.ArgumentParser) -> None:
    source: dict[str, Any] = {"nargs": 3, "metavar": ("ANNOTATIONS", "IMAGES", "COPIES")}
    more: dict[str, Any] = source | {"action": "append", "default": []}
    parser.add_argument("--base", required=True, help="the source that the vocabulary starts from", **source)
    parser.add_argument("--add", help="another source", **more)
    parser.add_argument("--add-sampled", help="another source, with its rare classes repeated", **more)
    _add_aliases(parser)
    parser.add_argument(
        "--min-instances",
        type=positive,
        default=30,
        metavar="N",
        help="rarer classes and attributes of the base are dropped (default: %(default)s)",
    )
    parser.add_argument(
        "--sample-to",
        type=positive,
        default=2000,
        metavar="N",
        help="the fewest instances of a class in a sampled source (default: %(default)s)",
    )
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.set_defaults(run=_merge)


def _merge(args: argparse.Namespace) -> None:
    from vitfast.vinvl import COPIES, Aliases, Source, merge

    warn_of_no_effect(args)
    sources = []
    for sampled, group in ((False, [args.base, *args.add]), (True, args.add_sampled)):
        for annotations, images, copies in group:
            count = COPIES.check(
                f"the copies of {annotations}", int(copies) if copies.isdecimal() else copies
            )
            sources.append(Source(annotations, images, count, sampled))
    summary = merge(sources, args.out, Aliases(args.aliases), args.min_instances, args.sample_to)
    for source in summary["sources"]:
        counts = "{pictures} pictures, {examples} examples an epoch, {new_classes} new classes"
        print(f"{printable(source['annotations'])}: {counts.format(**source)}")
    print(f"{summary['classes']} classes and {summary['attributes']} attributes in {printable(args.out)}")


def _add_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="DIR", help="what `vitfast vinvl merge` wrote")
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--backbone",
        default="timm/resnet50.a1_in1k",
        metavar="NAME",
        help="an ImageNet ResNet or ResNeXt to start from, or none (default: %(default)s)",
    )
    start.add_argument("--detector", metavar="NAME", help="an earlier detector to start from")
    parser.add_argument("--attributes", action="store_true", help="train the attribute head too")
    parser.add_argument(
        "--settings", metavar="FILE", help="the detector's yaml (default: as the released one)"
    )
    add_set_option(parser)
    parser.add_argument("--val", nargs=2, metavar=("ANNOTATIONS", "IMAGES"), help="to evaluate on")
    _add_aliases(parser)
    parser.add_argument("--optimizer", choices=("sgd", "adamw"), help="(default: sgd)")
    add_white_option(parser)
    add_training_options(parser, **dict.fromkeys(_FROM_SOLVER))
    parser.epilog = (
        "What has no default here follows the SOLVER of --settings, or else the authors' recipe: 1,800,000 "
        "steps of 16 pictures, a rate of 0.005 (0.002 with --detector) and 4,000 steps of warm-up."
    )
    parser.set_defaults(run=_train)


def _train(args: argparse.Namespace) -> None:
    from vitfast.vinvl import Corpus, Recipe

    begun = stored_recipe(args.out) if args.resume else {}
    options = {name: getattr(args, name) for name in ("backbone", "detector", "settings", "attributes")}
    recipe = Recipe(**options, overrides=dict(args.set), optimizer=args.optimizer, begun=begun)
    settings, corpus = settings_from(args, **recipe.solver.settings()), Corpus(args.data)
    if not begun:
        check_vacant(args.out, "labelmap.json")
    if args.attributes and not corpus.label_map.attributes:
        raise ValueError(
            f"--attributes: the base source of {args.data} has no attributes that are common enough"
        )
    task = recipe.task(corpus, settings, args.white)
    task.evaluation = args.val and _evaluation(task.model, args.val[0], args.val[1], args, {})
    train(task, settings)


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("annotations", metavar="ANNOTATIONS")
    parser.add_argument("images", metavar="IMAGES", help="the folder that its file names start from")
    parser.add_argument(
        "--detector", required=True, metavar="NAME", help="a folder, file or Hugging Face name"
    )
    _add_aliases(parser)
    add_set_option(parser)
    parser.add_argument(
        "--workers", type=WORKERS, default=0, metavar="N", help="data-loading processes of each rank"
    )
    text = "seconds that a rank waits for the others (default: %(default)s)"
    parser.add_argument("--timeout", type=COUNT, default=Settings.timeout, metavar="N", help=text)
    add_white_option(parser)
    add_device_options(parser)
    add_precision_option(parser)
    parser.set_defaults(run=_evaluate)


def _evaluate(args: argparse.Namespace) -> None:
    from vitfast.vinvl import AttrRCNN, freeze_detector

    run, precision = Run(settings_from(args)), precision_from(args)
    model = AttrRCNN.from_pretrained(args.detector, dict(args.set)).to(run.device)
    freeze_detector(model, args.dtype, precision)
    metrics = _evaluation(model, args.annotations, args.images, args, dict(args.set))(model, run)
    if run.rank == 0:
        print(json.dumps(metrics, indent=2))


def _evaluation(
    model: "AttrRCNN", annotations: str, images: str, args: argparse.Namespace, overrides: dict[str, str]
) -> "Evaluation":
    from vitfast.vinvl import Aliases, Evaluation

    evaluation = Evaluation(model, annotations, images, Aliases(args.aliases), overrides, args.white)
    for names, fate in (
        (evaluation.unknown, "classes that the detector lacks count only for localisation (see --aliases)"),
        (evaluation.unknown_attributes, "attributes that the detector lacks are not scored"),
    ):
        if names and os.environ.get("RANK", "0") == "0":
            print(f"vitfast: {len(names)} {fate}: {printable(', '.join(names[:5]))}", file=sys.stderr)
    return evaluation
