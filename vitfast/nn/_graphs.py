"""`freeze(cuda_graphs=True)`: the torch interpreter, captured for a few buckets of shape.

A graph reads the parameters where they lie, so it follows any write to them, and is dropped if they move.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vitfast import ops
from vitfast.ops import Batch

MOST_GRAPHS = 16
_LENGTH_STEP = 32

# CUDA forbids a synchronisation, which begins each capture, during any other capture in the process.
_lock = threading.Lock()
# Where each GPU's last graph ran. The next waits for it, since all share one workspace of cuBLAS.
_last_streams: dict[torch.device, torch.cuda.Stream] = {}

Interpreter = Callable[[Batch, int], Tensor]  # of a batch, and the length of its sequences


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    out: Tensor


class Graphs:
    """Those of one program. They share their memory, so one runs at a time, and its result is copied out."""

    def __init__(self, _program: object) -> None:
        self._graphs: dict[tuple[object, ...], _Graph | None] = {}  # None where the capture failed
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, interpreter: Interpreter, batch: Batch, like: Tensor) -> Tensor | None:
        """The result for a padded batch. None if it has no graph, and cannot be given one."""
        count, mask, bias = batch.sequences, batch.mask, batch.bias
        length = next(iter(batch.inputs.values())).shape[0] // count
        bucket = 1 << (count - 1).bit_length(), length if mask is None else length + -length % _LENGTH_STEP
        dtypes = [(name, x.dtype) for name, x in batch.inputs.items()]
        key = *bucket, mask is None, bias is None, *dtypes, ops.autocast_dtype(like), ops.float32_precision()
        with _lock, torch.cuda.device(like.device), torch.inference_mode(False), torch.no_grad():
            stream = torch.cuda.current_stream()
            if (last := _last_streams.get(like.device, stream)) != stream:
                stream.wait_stream(last)
            _last_streams[like.device] = stream
            if key not in self._graphs and len(self._graphs) < MOST_GRAPHS:
                self._graphs[key] = self._capture(interpreter, _blank(batch, *bucket), bucket[1], like.device)
            if (graph := self._graphs.get(key)) is None:
                return None
            for name, x in batch.inputs.items():
                _write(graph.batch.inputs[name].unflatten(0, bucket), x.unflatten(0, (count, length)))
            if graph.batch.mask is not None and mask is not None:
                _write(graph.batch.mask, mask.expand(count, 1, 1, length))
            if graph.batch.bias is not None and bias is not None:
                _write(graph.batch.bias, bias)
            graph.graph.replay()
            rows = graph.out.unflatten(0, (bucket[0], -1))[:count, :length]
            return rows.clone(memory_format=torch.contiguous_format).flatten(0, 1)

    def _capture(
        self, interpreter: Interpreter, batch: Batch, length: int, device: torch.device
    ) -> _Graph | None:
        dtype, is_cast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        graph, stream = torch.cuda.CUDAGraph(), _capturing_stream(device)
        with torch.autocast("cuda", dtype, is_cast, cache_enabled=False), _running_on(stream):
            interpreter(batch, length)  # kernels are compiled and proved outside the capture
            try:
                with torch.cuda.graph(graph, self._pool, stream, "thread_local"):
                    out = interpreter(batch, length)
            except RuntimeError as error:
                if not any(self._graphs.values()):  # a pool ends with its last graph
                    self._pool = torch.cuda.graph_pool_handle()
                ops.announce_fallback(
                    f"a CUDA graph could not be captured, so such calls run without one: {error}"
                )
                return None
        return _Graph(graph, batch, out)


@functools.cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """A pool hands freed memory out again only on the stream that it was made for."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _running_on(stream: torch.cuda.Stream) -> Iterator[None]:
    """In order with the caller's stream. That is put back, which a capture that fails does not do."""
    own = torch.cuda.current_stream()
    stream.wait_stream(own)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        own.wait_stream(stream)


def _blank(batch: Batch, count: int, length: int) -> Batch:
    inputs = {name: x.new_zeros(count * length, *x.shape[1:]) for name, x in batch.inputs.items()}
    mask = None if batch.mask is None else batch.mask.new_ones(count, 1, 1, length)
    bias = None if batch.bias is None else batch.bias.new_zeros(*batch.bias.shape[:2], length, length)
    chosen = None if batch.chosen is None else torch.arange(count, device=batch.chosen.device) * length
    return Batch(inputs, count, None, mask, bias, chosen)


def _write(kept: Tensor, given: Tensor) -> None:
    """Zeros fill the rest of the bucket, where an earlier call may have left a NaN."""
    if kept.shape != given.shape:
        kept = kept.zero_()[tuple(map(slice, given.shape))]
    kept.copy_(given)
