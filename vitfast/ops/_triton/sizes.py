"""Host-side arithmetic. Triton's own helpers can also run inside kernels, and cost microseconds a call."""

from torch import Tensor


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def strided(tensor: Tensor | None) -> tuple[Tensor | int, ...] | None:
    """A tensor and its strides as one kernel argument.

    Triton compiles in whether each stride is 1 or a multiple of 16, which is what lets it load 16 bytes at
    a time. Lengths must not be compiled in, so kernels take them apart, under `do_not_specialize`.
    """
    return None if tensor is None else (tensor, *tensor.stride())


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
