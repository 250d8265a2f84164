"""`vitfast vinvl`: merge annotation files into a corpus, train the detector on it, and score it."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from vitfast.cli._detector_options import add_set_option, detector_dtype
from vitfast.cli._options import add_device_options, add_precision_option, positive, printable
from vitfast.cli._training import add_training_options, settings_from
from vitfast.io import WORKERS

_SCALES = {"INPUT.MIN_SIZE_TRAIN": (400, 500, 600, 700), "INPUT.MAX_SIZE_TRAIN": 1000}
_ATTRIBUTE_LOSS_WEIGHT = 1.25


def add_command(commands: Any) -> None:
    parser = commands.add_parser("vinvl", help="train and score the object and attribute detector")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_merge(actions.add_parser("merge", help="build a corpus and vocabulary from COCO-format files"))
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
    parser.add_argument("--optimizer", choices=("sgd", "adamw"), default="sgd", help="(default: %(default)s)")
    add_training_options(
        parser, steps=1_800_000, batch_size=16, lr=0.01, weight_decay=1e-4, warmup=500, clip=10
    )
    parser.set_defaults(run=_train)


def _train(args: argparse.Namespace) -> None:
    from vitfast import vinvl
    from vitfast.training import fingerprint, train

    settings, corpus = settings_from(args), vinvl.Corpus(args.data)
    if args.attributes and not corpus.label_map.attributes:
        raise ValueError(
            f"--attributes: the base source of {args.data} has no attributes that are common enough"
        )
    if args.detector and args.settings:
        raise ValueError("--detector brings its own settings: change them with --set, not --settings")
    overrides = {"MODEL.ATTRIBUTE_ON": args.attributes, "TEST.IGNORE_BOX_REGRESSION": False}
    if args.attributes and not args.settings:
        overrides["MODEL.ROI_ATTRIBUTE_HEAD.LOSS_WEIGHT"] = _ATTRIBUTE_LOSS_WEIGHT
    overrides |= dict(args.set)
    cfg = vinvl.load_config(args.settings, None if args.settings else _SCALES)
    torch.manual_seed(settings.seed)
    if args.detector:
        model = vinvl.from_detector(args.detector, overrides, corpus.label_map)
        moved_on = Path(args.detector).resolve() == Path(args.out).resolve()
        start = None if moved_on else fingerprint(model.backbone)
    elif args.backbone.lower() == "none":  # and so nothing worth freezing
        overrides = {"MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 0} | overrides
        model, start = vinvl.new_detector(cfg, overrides, corpus.label_map), fingerprint(None)
    else:
        model = vinvl.from_imagenet(args.backbone, cfg, overrides, corpus.label_map)
        start = fingerprint(model.backbone)
    evaluation = args.val and _evaluation(model, args.val[0], args.val[1], args.aliases, {})
    train(vinvl.Detection(model, corpus, evaluation, args.optimizer == "adamw", start), settings)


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
    add_device_options(parser)
    add_precision_option(parser)
    parser.set_defaults(run=_evaluate)


def _evaluate(args: argparse.Namespace) -> None:
    from vitfast.training import Run, Settings
    from vitfast.vinvl import AttrRCNN

    run, dtype = Run(Settings(device=args.device, workers=args.workers)), detector_dtype(args)
    model = AttrRCNN.from_pretrained(args.detector, dict(args.set)).to(run.device)._freeze(dtype)
    metrics = _evaluation(model, args.annotations, args.images, args.aliases, dict(args.set))(model, run)
    if run.rank == 0:
        print(json.dumps(metrics, indent=2))


def _evaluation(model: Any, annotations: str, images: str, aliases: str | None, overrides: Any) -> Any:
    from vitfast.vinvl import Aliases, Evaluation

    evaluation = Evaluation(model, annotations, images, Aliases(aliases), overrides)
    for names, fate in (
        (evaluation.unknown, "classes that the detector lacks count only for localisation (see --aliases)"),
        (evaluation.unknown_attributes, "attributes that the detector lacks are not scored"),
    ):
        if names and os.environ.get("RANK", "0") == "0":
            print(f"vitfast: {len(names)} {fate}: {printable(', '.join(names[:5]))}", file=sys.stderr)
    return evaluation
