"""`vitfast explain`: how a model will run once it is frozen."""

import argparse

import vitfast
from vitfast.cli._options import Subcommands, add_device_options, add_precision_option, precision_from, quiet


def add_command(commands: Subcommands) -> None:
    parser = commands.add_parser("explain", help="show the route that a frozen model takes, and why")
    parser.add_argument("model", metavar="NAME", help="a folder or Hugging Face name")
    parser.add_argument("--skip-padding", action="store_true", help="as freeze's skip_padding=True")
    add_device_options(parser)
    add_precision_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vitfast._bench import load_model

    precision = precision_from(args)
    with quiet():
        model = load_model(args.model, args.dtype).to(args.device)
    print(vitfast.explain(vitfast.freeze(model, precision=precision, skip_padding=args.skip_padding)))
