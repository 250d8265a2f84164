"""Race our attention with no mask against torch's, for `LONGEST_WIN` in vitfast/ops/_triton/table.py."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu_check.candidates import Step
from vitfast._bench.measure import assert_agree
from vitfast._bench.work import with_gradients
from vitfast.ops import attention, attention_packed
from vitfast.ops._attention import torch_kernels
from vitfast.ops._attention.problem import Attention

LENGTHS = 32, 64, 128, 256, 512
WIDTH, DROPOUT = 64, 0.1

Times = dict[str, list[float]]  # by pass: our microseconds, and torch's


def layouts(device: str) -> Iterator[bool]:
    """Whether tokens are packed. torch's only kernel for packed tokens needs a GPU."""
    if device == "cuda" and torch_kernels.has_flash(torch.device(device), torch.bfloat16, WIDTH):
        yield True
    yield False


def race(packed: bool, batch: int, longest: int, device: str, microseconds: Callable[[Step], float]) -> Times:
    """Packed sequences are from a quarter of `longest` to all of it, and train with dropout, as texts do."""
    heads, offsets = 12 if device == "cuda" else 1, None
    if packed:
        ends = torch.linspace(longest, longest / 4, batch).int().cumsum(0)
        offsets, shape = torch.nn.functional.pad(ends, (1, 0)).int().to(device), (int(ends[-1]), heads, WIDTH)
    else:
        shape = batch, longest, heads, WIDTH
    *inputs, upstream = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(4))
    if not packed:
        *inputs, upstream = (x.transpose(1, 2) for x in (*inputs, upstream))

    def ours(*qkv: Tensor, dropout_p: float = 0.0) -> Tensor:
        return (partial(attention_packed, q_offsets=offsets) if packed else attention)(
            *qkv, dropout_p=dropout_p
        )

    def theirs(*qkv: Tensor, dropout_p: float = 0.0) -> Tensor:
        problem = Attention(*qkv, None, offsets, offsets, None, dropout_p, False, WIDTH**-0.5)
        return torch_kernels.flash_forward(problem, longest)[0] if packed else torch_kernels.sdpa(problem)

    assert_agree(ours(*inputs), theirs(*inputs))
    leaves = [x.detach().requires_grad_() for x in inputs]
    training = [partial(side, dropout_p=DROPOUT * packed) for side in (ours, theirs)]
    return {
        "inference": [round(microseconds(partial(side, *inputs)), 1) for side in (ours, theirs)],
        "training": [
            round(microseconds(partial(with_gradients, side, leaves, upstream)), 1) for side in training
        ],
    }


def line(architecture: int, packed: bool, by_length: dict[str, Times]) -> str:
    """For the table: the length up to which ours won every race."""
    peer = "the flash kernel" if packed else "SDPA"
    wins = itertools.takewhile(
        lambda length: all(ours < theirs for ours, theirs in by_length[length].values()),
        sorted(by_length, key=int),
    )
    if longest := max(map(int, wins), default=0):
        return f'({architecture}, "half", {packed}): {longest},  # LONGEST_WIN, against {peer}'
    return f"# LONGEST_WIN: no win against {peer}"
