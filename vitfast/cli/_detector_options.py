"""The options of the commands that run the detector."""

import argparse
import sys
from typing import Any

from tqdm import tqdm

from vitfast.cli._options import (
    add_device_options,
    add_precision_option,
    add_white_option,
    precision_from,
    printable,
)


def add_set_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        type=_setting,
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="change the detector's settings, such as MODEL.ROI_HEADS.SCORE_THRESH=0.3",
    )


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key.strip().upper(), value


def add_extractor_options(parser: argparse.ArgumentParser, default_filter: str) -> None:
    parser.add_argument("--detector", metavar="NAME", help="a folder, weights file or Hugging Face name")
    parser.add_argument("--label-map", metavar="FILE", help="its class names, if not beside its weights")
    parser.add_argument(
        "--nms-filter",
        type=int,
        choices=(0, 1, 2),
        help=f"2 is class-agnostic; 1 suits the released OSCAR+ checkpoints (default: {default_filter})",
    )
    add_set_option(parser)
    add_white_option(parser)
    add_device_options(parser)
    add_precision_option(parser)


def extractor_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `RegionExtractor`. There is no default detector, since no official copy is online."""
    if args.detector is None:
        from vitfast.vinvl import WHAT_TO_GET

        raise ValueError(f"--detector is missing. {WHAT_TO_GET}")
    options = {
        name: getattr(args, name) for name in ("detector", "label_map", "nms_filter", "device", "white")
    }
    given = {name: value for name, value in options.items() if value is not None}
    return given | {"dtype": args.dtype, "precision": precision_from(args), "overrides": dict(args.set)}


def report(message: str) -> None:
    """An unreadable picture, above the progress bar."""
    tqdm.write(f"vitfast: {printable(message)}", file=sys.stderr)
