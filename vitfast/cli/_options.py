"""Options and output that several commands share."""

import argparse

import torch


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {value}")
    return value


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
