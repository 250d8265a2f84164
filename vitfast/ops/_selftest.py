"""Runs each op's `selftest.cases` on every device and instruction set, with its kernel forced."""

from collections.abc import Iterator

import torch

from vitfast.ops._add_layer_norm import selftest as add_layer_norm
from vitfast.ops._attention import selftest as attention
from vitfast.ops._backends import KERNELS, extension
from vitfast.ops._forcing import backend
from vitfast.ops._gradient_mask import selftest as gradient_mask
from vitfast.ops._linear import selftest as linear
from vitfast.ops._nms import selftest as nms
from vitfast.ops._patch_embed import selftest as patch_embed

_CASES = {
    "patch_embed": patch_embed.cases,
    "attention": attention.cases,
    "add_layer_norm": add_layer_norm.cases,
    "masked_grad_merge": gradient_mask.merge_cases,
    "mask_prune": gradient_mask.prune_cases,
    "nms": nms.cases,
}
_CPU_CASES = _CASES | {"linear": linear.cases}


def run_checks() -> Iterator[tuple[str, str, int, list[str]]]:
    """For each place and op: their names, the number of cases, and a line for each case that failed."""
    for place, device in _places():
        for op, cases in (_CPU_CASES if device.type == "cpu" else _CASES).items():
            count, problems = 0, []
            torch.manual_seed(0)
            for name, check in cases(device):
                count += 1
                try:
                    with backend("native" if device.type == "cpu" else KERNELS[op][device.type]):
                        check()
                except Exception as error:  # one broken kernel must not hide the state of the others
                    problems.append(f"{name}: {type(error).__name__}: {error}")
            yield place, op, count, problems


def _places() -> Iterator[tuple[str, torch.device]]:
    if (native := extension()) is None:
        yield "cpu", torch.device("cpu")  # where every case fails, and says why
    else:
        previous = native.instruction_set()
        try:
            for name in native.instruction_sets():
                native.use_instruction_set(name)
                yield f"cpu, {name}", torch.device("cpu")
        finally:
            native.use_instruction_set(previous)
    for index in range(torch.cuda.device_count()):
        yield f"cuda:{index}", torch.device("cuda", index)
