"""Options and output that several commands share."""

import argparse
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from vitfast.io import COUNT, WHITE

Subcommands = argparse._SubParsersAction
OptionGroup = argparse._ActionsContainer  # a parser, or a group of its options

positive = COUNT


def add_precision_option(parser: argparse.ArgumentParser) -> None:
    text = "of the dense products; bfloat16 and int8 are faster, and less exact (default: as --dtype)"
    parser.add_argument("--precision", choices=("float32", "bfloat16", "int8"), help=text)


def precision_from(args: argparse.Namespace) -> str | None:
    """As `vitfast.freeze` takes it."""
    precision = getattr(args, "precision", None)
    if precision == "float32" and args.dtype != torch.float32:
        raise ValueError(f"--precision float32 contradicts --dtype {str(args.dtype).removeprefix('torch.')}")
    return None if precision == "float32" else precision


def add_white_option(parser: OptionGroup) -> None:
    text = "the value of white in pictures of 16 bits or more, such as 4095 (default: as their depth says)"
    parser.add_argument("--white", type=WHITE, metavar="X", help=text)


def add_fields_option(parser: OptionGroup) -> None:
    """`--set`, whose value is a list of (field, value)."""
    text = "change fields of the model's config.json"
    parser.add_argument(
        "--set", type=_field, nargs="+", action="extend", default=[], metavar="FIELD=VALUE", help=text
    )


def _field(text: str) -> tuple[str, object]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"expected FIELD=VALUE, not {text!r:.80}")
    try:
        return name, json.loads(value.lower() if value.isalpha() else value)
    except ValueError:
        return name, value
    except RecursionError:
        raise argparse.ArgumentTypeError(f"the value of {name} is nested too deep") from None


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=_device, default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)"
    )
    parser.add_argument(
        "--dtype", type=_dtype, default="float32", help="float32 (default), bfloat16 or float16"
    )


def _device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    names = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in ("auto", *names):
        raise argparse.ArgumentTypeError(f"this machine has {', '.join(names)}, not {name!r}")
    return torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)


def _dtype(name: str) -> torch.dtype:
    if name not in ("float32", "bfloat16", "float16"):
        raise argparse.ArgumentTypeError(f"must be float32, bfloat16 or float16, not {name!r}")
    return getattr(torch, name)


def printable(text: object) -> str:
    """A file name or label, with whatever would break a line or steer a terminal spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


@contextmanager
def quiet() -> Iterator[None]:
    """transformers lists weights that we do not need, and any that we miss is an error."""
    from transformers import logging

    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
