"""The runner of `freeze(cuda_graphs=True)`: the op-by-op runner, captured for a few buckets of shape.

A graph reads the parameters where they lie, so it follows any write to them, and is dropped if they move.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitfast import ops
from vitfast.nn._frozen import Stamp
from vitfast.nn._packing import padded
from vitfast.nn._plan import Plan
from vitfast.nn._run_ops import Extras, run_ops

MOST_GRAPHS = 16
MOST_TOKENS = 8192  # beyond which the GPU is the slower side, and padding costs more than launches
_LENGTH_STEP = 32


class _Graph(NamedTuple):
    graph: Any
    hidden: Tensor
    mask: Tensor | None
    out: Tensor


class Graphs:
    """They share one pool of memory, so one runs at a time, and its result is copied out."""

    def __init__(self, plan: Plan) -> None:
        self.stamp = Stamp(plan.tensors, copied=False)
        self._graphs: dict[Any, _Graph] = {}
        self._lock, self._pool = threading.Lock(), torch.cuda.graph_pool_handle()
        self._stream: Any = None

    def run(self, plan: Plan, hidden: Tensor, mask: Tensor | None, first_only: bool) -> Tensor | None:
        """(B,N,D), or (B,1,D). None if the call has no graph, and there is no room for another."""
        batch, length, _ = hidden.shape
        bucket = 1 << (batch - 1).bit_length(), length if mask is None else length + -length % _LENGTH_STEP
        modes = hidden.dtype, ops.autocast_dtype(hidden), ops.float32_precision()
        key = *bucket, mask is None, first_only, *modes
        with self._lock, torch.cuda.device(hidden.device), torch.inference_mode(False), torch.no_grad():
            stream = torch.cuda.current_stream()
            if self._stream not in (None, stream):
                stream.wait_stream(self._stream)
            self._stream = stream
            if (graph := self._graphs.get(key)) is None:
                if len(self._graphs) == MOST_GRAPHS:
                    return None
                graph = self._graphs[key] = self._capture(plan, bucket, hidden, mask is not None, first_only)
            graph.hidden[:batch, :length] = hidden
            if graph.mask is not None and mask is not None:
                graph.mask.zero_()[:batch, :, :, :length] = mask
            graph.graph.replay()
            return graph.out[:batch, :length].clone()

    def _capture(
        self, plan: Plan, bucket: tuple[int, int], like: Tensor, masked: bool, first_only: bool
    ) -> _Graph:
        hidden = like.new_zeros(*bucket, like.shape[2])
        mask = like.new_ones(bucket[0], 1, 1, bucket[1], dtype=torch.bool) if masked else None
        dtype, is_cast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")

        def run() -> Tensor:
            with torch.autocast("cuda", dtype, is_cast, cache_enabled=False):
                layout = padded(plan, hidden, mask, None, {}, 0 if first_only else None)
                out = run_ops(plan.layers, plan.final_norm, hidden.flatten(0, 1), layout, Extras())
            return out.unflatten(0, (bucket[0], -1))

        run()  # kernels are compiled and proved outside the capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, torch.cuda.Stream(), capture_error_mode="thread_local"):
            out = run()
        return _Graph(graph, hidden, mask, out)


def graphs_of(plan: Plan) -> Graphs:
    graphs = plan.prepared.get("graphs")
    if graphs is None or not graphs.stamp.stands():
        plan.prepared.clear()
        graphs = plan.prepared["graphs"] = Graphs(plan)
    return graphs
