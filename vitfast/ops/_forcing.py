"""`vitfast.backend` and VITFAST_BACKEND: the back end that the user has asked for, if any."""

import dataclasses
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vitfast.ops import _torch_state

BACKENDS = ("reference", "native", "triton")
_MOST_ENDED_BLOCKS = 64


@dataclasses.dataclass(eq=False)
class _Block:
    """One `with backend(name)`, and the numbers of the autograd nodes that its thread made inside it."""

    name: str
    thread: threading.Thread
    first_node: int
    end_node: float = math.inf


class _ThisThread(threading.local):
    name: str | None = None


# Replaced whole, under the lock, so that readers need none. The newest block comes first.
_blocks: tuple[_Block, ...] = ()
_lock = threading.Lock()
# The innermost open block of this thread, and the newest of any: plain values, which torch.compile guards.
_this_thread = _ThisThread()
_newest: str | None = None


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force every op onto one back end. An op that cannot run there raises.

    A thread follows its own innermost block, and a thread that has none follows the newest block of any
    other. A checkpoint is recomputed on the back end of its forward pass, even after the block has ended.

    Args:
        name: "reference", "native" or "triton".
    """
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {BACKENDS}, not {name!r}")
    # A block inside a checkpoint is entered again by the recomputation, and says nothing of the rest of it.
    replayed = _torch_state.has_saved_tensor_hooks() or _torch_state.running_node_number() is not None
    block = _Block(name, threading.current_thread(), -1 if replayed else _torch_state.next_node_number())
    outer, _this_thread.name = _this_thread.name, name
    _update(block)
    try:
        yield
    finally:
        _this_thread.name = outer
        block.end_node = -1 if replayed else _torch_state.next_node_number()
        _update()


def _update(*opened: _Block) -> None:
    global _blocks, _newest
    with _lock:
        blocks = [block for block in (*opened, *_blocks) if block.first_node < block.end_node]
        forgotten = [block for block in blocks if block.end_node < math.inf][_MOST_ENDED_BLOCKS:]
        _blocks = tuple(block for block in blocks if block not in forgotten)
        _newest = next((block.name for block in _blocks if block.end_node == math.inf), None)


def forced_by_block() -> str | None:
    if not torch.compiler.is_dynamo_compiling():
        if not _blocks:
            return None
        if (node := _torch_state.running_node_number()) is not None:
            return _forced_when_made(node)
    return _this_thread.name or _newest


def _forced_when_made(node: int) -> str | None:
    """Ops that run within a backward pass are a recomputation, and get the back end of the node's time."""
    thread = threading.current_thread()
    works_for_others = isinstance(thread, threading._DummyThread)  # as autograd's thread for a GPU does
    for block in _blocks:
        if (works_for_others or block.thread is thread) and block.first_node <= node < block.end_node:
            return block.name
    others = (block.name for block in _blocks if block.thread is not thread and block.end_node == math.inf)
    return None if works_for_others else next(others, None)


def requested() -> str | None:
    """The back end that a block or the environment forces."""
    return forced_by_block() or _from_environment()


@torch.compiler.assume_constant_result
def _from_environment() -> str | None:
    name = os.environ.get("VITFAST_BACKEND")
    if name and name not in BACKENDS:
        raise ValueError(f"VITFAST_BACKEND must be one of {BACKENDS}, not {name!r}")
    return name or None
