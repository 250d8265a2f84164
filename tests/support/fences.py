"""Stands in for the ops' allocator, to catch elements left unwritten and writes out of bounds."""

import math

import torch

MARGIN = 256  # bytes, which keeps torch's alignment
CANARY, POISON = 0xA5, 0xFF  # the poison is NaN in every float type, and -1 as an integer


class Fences:
    def __init__(self):
        self.buffers = []

    def empty(self, shape, like, dtype=None, order=None):
        dtype, order = dtype or like.dtype, list(order or range(len(shape)))
        size = math.prod(shape) * dtype.itemsize
        buffer = torch.full((size + 2 * MARGIN,), CANARY, dtype=torch.uint8, device=like.device)
        buffer[MARGIN : MARGIN + size] = POISON
        self.buffers.append(buffer)
        strides = torch.empty_permuted(shape, order, device="meta").stride()
        tensor = torch.empty(0, dtype=dtype, device=like.device)
        return tensor.set_(buffer.untyped_storage(), MARGIN // dtype.itemsize, shape, strides)

    def check(self):
        for buffer in self.buffers:
            assert (buffer[:MARGIN] == CANARY).all(), "a kernel wrote before its buffer"
            assert (buffer[-MARGIN:] == CANARY).all(), "a kernel wrote past its buffer"
