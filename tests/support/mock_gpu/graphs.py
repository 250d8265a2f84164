"""CUDA graphs for the mock. A capture notes the work that would write values, and a replay does it.

As on a card, a replay runs none of the caller's Python, uses the captured memory, and a capture may not wait.
"""

from contextlib import contextmanager

import torch

from tests.support.mock_gpu import device

_capturing = []


class Graph:
    def __init__(self):
        self.work = []

    def replay(self):
        device.state.launches += 1
        with torch._C._DisableTorchDispatch(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for write in self.work:
                write()


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    waits = device.state.waits
    _capturing.append(graph)
    try:
        with torch.cuda.stream(stream or torch.cuda.Stream()):
            yield
    finally:
        _capturing.pop()
    if device.state.waits != waits:
        raise RuntimeError("the host waited for the GPU during a capture")


def is_capturing():
    return bool(_capturing)


def postponed(write):
    """Whether a capture has taken `write`, which keeps its tensors alive as a graph's pool would."""
    if _capturing:
        _capturing[-1].work.append(write)
    return is_capturing()
