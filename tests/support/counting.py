"""Counts what costs time on a GPU whatever the sizes: kernels that torch launches, and waits for results."""

import warnings
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_FREE = (
    "empty",
    "new_empty",
    "promote_types",
    "_unsafe_view",
    "_attention",
    "_add_layer_norm",
    "_patch_embed",
)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class TorchWork(TorchDispatchMode):
    """The torch ops that would launch a kernel, and those that would wait. vitfast's own are left out."""

    def __init__(self):
        super().__init__()
        self.launches, self.waits = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not (op.is_view or name.startswith(_FREE)):
            self.launches.append(name)
        if op.overloadpacket in _INDEXING:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                self.waits.append(f"{name} by a mask")
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
            self.waits.append(name)
        return op(*args, **kwargs or {})


class _Reads(TorchFunctionMode):
    """On the CPU these reach no op."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            self.waits.append(function.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def noting_waits(device):
    """Gives a list that, at the end, names each wait for the GPU. On the CPU, each that a GPU would need."""
    if device == "cpu":
        with TorchWork() as work, _Reads(work.waits):
            yield work.waits
        return
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
