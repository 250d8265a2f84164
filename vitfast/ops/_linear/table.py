"""Where torch's product is the faster on a CPU. A forced back end overrides all but the packing."""

import torch

from vitfast.ops._backends import extension

# Below this many multiply-adds, a Python autograd node costs more than the kernel saves.
_SMALLEST_TRAINED = 2**22
# From this many rows, a library that is tuned for the processor beats the kernel's plain C++ form.
_MOST_PLAIN_ROWS = 8
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16")) and torch.backends.mkldnn.is_available()


def torch_packs_better(dtype: torch.dtype) -> bool:
    """oneDNN multiplies bf16 on AMX tiles, which the kernel does not use."""
    return dtype == torch.bfloat16 and _HAS_AMX


def torch_is_faster(rows: int, weights: int, dtype: torch.dtype, trains: bool) -> bool:
    """For a plain weight of `weights` values."""
    return (
        torch_packs_better(dtype)
        or (trains and rows * weights < _SMALLEST_TRAINED)
        or (_is_plain() and rows > _MOST_PLAIN_ROWS and dtype == torch.float32)
    )


@torch.compiler.assume_constant_result
def _is_plain() -> bool:
    return (native := extension()) is not None and native.instruction_set() == "plain"
