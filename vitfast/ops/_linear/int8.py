"""How rows are rounded to int8. csrc/cpu/product/quantize.h does the same to a product's input, bit for bit.

An encoder's activations have a few channels that dwarf the rest. So each run of ROTATION channels first goes
through a Walsh-Hadamard transform, which spreads an outlier over the run. Inputs and weights get the same
one, so their products only grow by the factor ROTATION, and one scale then serves a whole row.

A value hundreds of times the rest would still leave them a few levels. Such a *coarse* row also keeps what
rounding took from it, and the product multiplies both.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

ROTATION = 32
MOST_CHANNELS = 2**17  # of which the largest products still sum to less than 2^31
FINER = 128
_COARSE = 4.5  # a row is coarse if most of its values are smaller than this, in levels
_SMALLEST = 2.0**-100


def rotate(rows: Tensor) -> Tensor:
    """Pads the last dimension to whole runs. Rotating twice multiplies by ROTATION."""
    rows = F.pad(rows, (0, -rows.shape[-1] % ROTATION))
    for stage in range(ROTATION.bit_length() - 1):
        first, second = rows.unflatten(-1, (-1, 2, 2**stage)).unbind(-2)
        rows = torch.stack([first + second, first - second], -2).flatten(-3)
    return rows


def quantize(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs as whole numbers from -127 to 127, their remainders, and the scale of each row. All are float32.

    Remainders are whole numbers too, in levels that are FINER times finer. Only a coarse row has any.
    """
    rotated = rotate(rows.float())
    largest = rotated.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST)
    levels = rotated * (largest.new_tensor(127) / largest)
    is_coarse = (2 * (levels.abs() < _COARSE).sum(-1, keepdim=True) > levels.shape[-1]) & (
        largest > _SMALLEST
    )
    return levels.round(), ((levels - levels.round()) * FINER).round() * is_coarse, largest / 127


def quantize_weights(rows: Tensor, paired: bool) -> tuple[Tensor, Tensor]:
    """Rows of whole runs as whole numbers from -127 to 127, and the scale of each one's products.

    If they are `paired`, two neighbours also sum to no more than 128 in size. That costs half a bit, and lets
    `vpmaddubsw` multiply them by any bytes without saturating.
    """
    with torch.autocast("cpu", enabled=False):
        rotated = (rows.float().reshape(-1, ROTATION) @ _hadamard()).view(rows.shape)
    largest = rotated.abs().amax(1).clamp_(min=_SMALLEST)
    if paired:
        largest = largest.maximum((rotated[:, ::2] + rotated[:, 1::2]).abs_().amax(1))
    return rotated.mul_(127 / largest[:, None]).round_(), largest / (127 * ROTATION)


@functools.cache
def _hadamard() -> Tensor:
    return rotate(torch.eye(ROTATION, dtype=torch.float32, device="cpu"))
