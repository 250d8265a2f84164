"""How rows are rounded to int8. csrc/cpu/product/quantize.h does the same to a product's input, bit for bit.

An encoder's activations have a few channels that dwarf the rest. So each run of ROTATION channels first goes
through a Walsh-Hadamard transform, which spreads an outlier over the run. Inputs and weights get the same
one, so their products only grow by the factor ROTATION, and one scale then serves a whole row.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

ROTATION = 32
MOST_CHANNELS = 2**17  # of which the largest products still sum to less than 2^31


def rotate(rows: Tensor) -> Tensor:
    """Pads the last dimension to whole runs. Rotating twice multiplies by ROTATION."""
    rows = F.pad(rows, (0, -rows.shape[-1] % ROTATION))
    for stage in range(ROTATION.bit_length() - 1):
        first, second = rows.unflatten(-1, (-1, 2, 2**stage)).unbind(-2)
        rows = torch.stack([first + second, first - second], -2).flatten(-3)
    return rows


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, as float32, and the scale of each row."""
    rotated = rotate(rows.float())
    largest = rotated.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    return (rotated * (largest.new_tensor(127) / largest)).round(), largest / 127
