"""`vitfast extract`: pictures to the feature and label files that OSCAR+ reads."""

import argparse
import os
from pathlib import Path

import torch

from vitfast.cli._detector_options import add_extractor_options, extractor_options, report
from vitfast.cli._options import Subcommands, printable
from vitfast.io import BATCH, COUNT


def add_command(commands: Subcommands) -> None:
    parser = commands.add_parser(
        "extract",
        help="write pictures' region features for OSCAR+",
        description="After an interruption, the same command goes on where it stopped.",
    )
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE", help="a picture, a folder of them, or a data set's yaml"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--layout",
        choices=("caption", "retrieval"),
        default="caption",
        help="NAME.feature.tsv, NAME.label.tsv and NAME.yaml (default), or features.tsv and predictions.tsv",
    )
    parser.add_argument("--name", default="test", help="the caption layout's split (default: %(default)s)")
    parser.add_argument("--captions", type=Path, metavar="FILE", help="a caption JSON for NAME.yaml to name")
    parser.add_argument(
        "--key",
        choices=("stem", "name", "number"),
        default="stem",
        help="the path below the folder without its suffix (default), with it, or its last number",
    )
    text = (
        "describe these boxes and no others: a label file of an earlier extraction, or JSON of lists by key"
    )
    parser.add_argument("--boxes", type=Path, metavar="FILE", help=text)
    parser.add_argument("--draw", action="store_true", help="also save pictures with boxes, in DIR/drawn")
    parser.add_argument("--batch-size", type=BATCH, help="(default: 8 on a GPU, 1 on a CPU)")
    parser.add_argument(
        "--shard", type=_shard, metavar="I/N", help="do part I of N, from 0 (default: torchrun's rank)"
    )
    add_extractor_options(parser, "2")
    parser.set_defaults(run=run)


def _shard(text: str) -> tuple[int, int]:
    rank, _, ranks = text.partition("/")
    if not (rank.isdecimal() and ranks.isdecimal() and int(rank) < COUNT(ranks)):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N - 1, not {text!r}")
    return int(rank), int(ranks)


def run(args: argparse.Namespace) -> int:
    from vitfast.vinvl import Extraction, RegionExtractor, keyed_images

    options = extractor_options(args)
    pictures = keyed_images(args.images, args.key, args.out)
    extraction = Extraction(pictures, args.out, args.layout, args.name, args.captions, args.boxes)
    rank, ranks = args.shard or (int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    if args.device == torch.device("cuda"):
        options["device"] = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    manifest = extraction.run(
        RegionExtractor(**options, batch_size=args.batch_size), rank, ranks, args.draw, report
    )
    if manifest is None:
        print(f"part {rank} of {ranks} is done; the last part to end writes the files")
        return 0
    skipped = len(manifest["unreadable"])
    note = f"; {skipped} unreadable, listed in {extraction.name}.extract.json" if skipped else ""
    print(f"{manifest['rows']} pictures in {printable(args.out)}{note}")
    return int(skipped > 0 and (ranks == 1 or not manifest["rows"]))  # torchrun would kill the other ranks
