"""`vitfast bench`: what this machine gains, in two minutes or less."""

import argparse
import json
from typing import Any

import torch

from vitfast.cli._options import add_device_options
from vitfast.io import BATCH, TOKENS


def add_command(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time each kernel, ViT and BERT beside their peers")
    parser.add_argument(
        "--model", metavar="NAME", help="instead, race this model: a folder or Hugging Face name"
    )
    parser.add_argument("--length", type=TOKENS, help="tokens in each of its texts (default: 128)")
    parser.add_argument("--batch-size", type=BATCH, help="(default: 4 on a CPU, 128 on a GPU)")
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an object per row")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vitfast._bench import Setting, duration, measure_rows, race_model

    if args.length and not args.model:
        raise ValueError("--length needs --model")
    if args.device.index is not None:
        torch.cuda.set_device(args.device)
    on_gpu = args.device.type == "cuda"
    setting = Setting(args.device.type, args.dtype, args.batch_size or (128 if on_gpu else 4))
    torch.manual_seed(0)
    rows, explanation = (
        race_model(args.model, setting, args.length) if args.model else (measure_rows(setting), "")
    )
    if args.json:
        print(json.dumps(list(rows), indent=2))
        return

    place = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{place}, {str(args.dtype).removeprefix('torch.')}, batch {setting.batch}; medians\n")
    if args.model:
        print(f"{'':<22}{'time':>10}{'gain':>9}  largest difference, on random inputs")
        for row in rows:
            print(
                f"{row['way']:<22}{duration(row['ms']):>10}{row['ratio']:8.2f}x  "
                f"{row['largest_difference']:.2g}"
            )
        print(f"\n{explanation}")
        return
    print(f"{'work':<44}{'vitfast':>10}{'peer':>10}{'ratio':>9}")
    for row in rows:
        times = f"{duration(row['vitfast_ms']):>10}{duration(row['peer_ms']):>10}"
        print(f"{row['work']:<44}{times}{row['ratio']:8.2f}x  {row['peer']}", flush=True)
