"""Running out of memory, in all the forms that it takes, as one line."""

import argparse
import re

import torch

_SIZES = (  # the options that take memory, the likeliest first
    *("batch_size", "text_batch_size", "eval_batch_size", "image_size", "max_length", "length"),
    *("max_seq_length", "max_img_seq_length", "num_beams", "samples", "workers"),
)
# On the host, torch raises a plain RuntimeError; a data loader reports a worker that the system killed.
_SYMPTOMS = re.compile(r"can(no|')t allocate memory|bad_alloc|out of memory|killed by signal: Killed", re.I)


def ran_out(error: BaseException | None) -> bool:
    if error is None or isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return error is not None
    worded = isinstance(error, (RuntimeError, OSError)) and _SYMPTOMS.search(str(error)) is not None
    return worded or ran_out(error.__cause__)


def advice(args: argparse.Namespace) -> str:
    flags = [f"--{name.replace('_', '-')}" for name in _SIZES if hasattr(args, name)]
    ways = [f"lower {' or '.join(flags)}"] if flags else []
    ways += ["raise --accumulate"] if hasattr(args, "accumulate") else []
    return f"out of memory: {', or '.join([*ways, 'take a smaller model or input'])}"
