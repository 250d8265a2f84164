"""What suits this processor. A forced back end overrides the choice of torch's product."""

import torch

from vitfast.ops._backends import extension

# Below this many multiply-adds, a Python autograd node costs more than the kernel saves.
_SMALLEST_TRAINED = 2**22
# From this many rows, a library that is tuned for the processor beats the kernel's plain C++ form.
_MOST_PLAIN_ROWS = 8


def wants_paired_weights() -> bool:
    """Without VNNI, int8 weights that `vpmaddubsw` can take are multiplied 1.7 times as fast."""
    return (native := extension()) is not None and native.units()["int8"] == "vpmaddubsw"


def has_bf16_vectors() -> bool:
    """Whether a vector instruction multiplies pairs of bf16 faster than another does float32."""
    return (native := extension()) is not None and native.units()["bfloat16"] == "vdpbf16ps"


def torch_is_faster(rows: int, weights: int, dtype: torch.dtype, trains: bool) -> bool:
    """For a plain weight of `weights` values."""
    return (trains and rows * weights < _SMALLEST_TRAINED) or (
        rows > _MOST_PLAIN_ROWS and dtype is torch.float32 and _is_plain()
    )


@torch.compiler.assume_constant_result
def _is_plain() -> bool:
    return (native := extension()) is not None and native.instruction_set() == "plain"
