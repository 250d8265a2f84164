"""What the calls into the extension share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitfast import _C
from vitfast.ops import _library
from vitfast.ops._torch_state import current_stream


def run_on_device(tensor: Tensor, kernel: Callable[..., Any], *args: Any) -> Any:
    """Run a kernel on the device of `tensor`: on torch's CPU threads, or on that GPU's current stream."""
    if not tensor.is_cuda:
        return kernel(*args, torch.get_num_threads())

    # Freed on return. torch hands the memory out again only to later work on the same stream.
    workspace = []

    def allocate(size: int) -> int:
        workspace.append(_library.empty((size,), tensor, torch.uint8))
        return workspace[-1].data_ptr()

    with torch.cuda.device(device := tensor.get_device()):
        return kernel(*args, _C.Stream(device, current_stream(device), allocate))
