"""`vitfast bench`: what this machine gains, in two minutes or less."""

import argparse
import json
from typing import TYPE_CHECKING

import torch

from vitfast.cli._options import Subcommands, add_device_options, add_white_option, printable, quiet
from vitfast.io import BATCH, TOKENS, Range

if TYPE_CHECKING:
    from vitfast._bench import Race

_ROWS = Range(1, 2**14)  # each is compared with every other
_FIGURES = {  # with their headings and forms
    "largest_difference": ("largest difference", ".2g"),
    "least_cosine": ("least cosine", ".5f"),
    "same_top_label": ("same top label", ".1%"),
    "same_neighbours": ("same 10 neighbours", ".1%"),
    "same_ten_best": ("same 10 best", ".1%"),
}


def add_command(commands: Subcommands) -> None:
    parser = commands.add_parser("bench", help="time each kernel, ViT and BERT beside their peers")
    parser.add_argument(
        "--model", metavar="NAME", help="instead, race this model: a folder or Hugging Face name"
    )
    text = "run it on a folder of pictures, a table, or a .txt file with a text on each line"
    parser.add_argument("--data", metavar="PATH", help=text)
    parser.add_argument(
        "--rows", type=_ROWS, metavar="N", help="the most inputs to take from it (default: 256)"
    )
    parser.add_argument(
        "--columns", nargs="+", metavar="NAME", help="a table's one or two texts, if not GLUE's"
    )
    add_white_option(parser)
    text = (
        "tokens in each random text (default: 128), or the most in one of --data (default: the model's own)"
    )
    parser.add_argument("--length", type=TOKENS, help=text)
    parser.add_argument("--batch-size", type=BATCH, help="(default: 4 on a CPU, 128 on a GPU)")
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an object per row")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vitfast._bench import Sample, Setting, duration, measure_rows, race_model

    for needed, names in ("model", ("length", "data")), ("data", ("rows", "columns", "white")):
        if not getattr(args, needed) and (given := [name for name in names if getattr(args, name)]):
            raise ValueError(f"--{given[0]} needs --{needed}")
    if args.device.index is not None:
        torch.cuda.set_device(args.device)
    on_gpu = args.device.type == "cuda"
    setting = Setting(args.device.type, args.dtype, args.batch_size or (128 if on_gpu else 4))
    place = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    heading = f"{place}, {str(args.dtype).removeprefix('torch.')}, batch {setting.batch}; medians\n"
    torch.manual_seed(0)
    if args.model:
        sample = Sample(args.data, args.rows or Sample().rows, args.length, args.columns, args.white)
        with quiet():
            race = race_model(args.model, setting, sample)
        print(json.dumps(race.rows, indent=2) if args.json else _report(race, heading))
    elif args.json:
        print(json.dumps(list(measure_rows(setting)), indent=2))
    else:
        print(f"{heading}\n{'work':<44}{'vitfast':>10}{'peer':>10}{'ratio':>9}")
        for row in measure_rows(setting):
            times = f"{duration(row['vitfast_ms']):>10}{duration(row['peer_ms']):>10}"
            print(f"{row['work']:<44}{times}{row['ratio']:8.2f}x  {row['peer']}", flush=True)


def _report(race: "Race", heading: str) -> str:
    from vitfast._bench import duration

    figures = {name: shown for name, shown in _FIGURES.items() if name in race.rows[0]}
    lines = [f"{'':<22}{'a batch':>10}{'gain':>9}" + "".join(f"{title:>20}" for title, _ in figures.values())]
    for row in race.rows:
        values = "".join(f"{row[name]:>20{form}}" for name, (_, form) in figures.items())
        lines.append(f"{row['way']:<22}{duration(row['ms']):>10}{row['ratio']:8.2f}x{values}")
    return "\n".join([printable(race.work), heading, *lines, "", race.explanation])
