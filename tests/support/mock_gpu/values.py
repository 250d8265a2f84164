"""Gives the mock's tensors their values, so that a test of answers can run on it.

An op of torch's goes through its CUDA code first, whose checks of devices and dtypes, layouts, launches and
waits are real. Its CPU kernel then writes the result, since the mock's memory is the host's.
"""

import functools
from contextlib import contextmanager, nullcontext

import torch
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.mock_gpu import device, graphs

aten, CPU = torch.ops.aten, torch.device("cpu")
_KEYS = torch._C.DispatchKey
_COMPOSITE, _EXPLICIT, _CUDA = _KEYS.CompositeImplicitAutograd, _KEYS.CompositeExplicitAutograd, _KEYS.CUDA

# These launch no kernel, so the mock does them right.
_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty),
    *(aten.new_empty_strided, aten.resize_, aten.set_, aten._unsafe_view, aten._local_scalar_dense),
    *(aten.record_stream, aten._pin_memory, aten.is_pinned, aten.is_set_to, aten.is_same_size),
    aten._fused_sdp_choice,
}
# torch compiles these for the card at run time, through more of the driver than the mock has.
_COMPILED_LATE = {aten.prod, aten.erfinv, aten.erfinv_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def on_host(value):
    """A CPU tensor in the memory of a mock one, or the CPU for a mock device."""
    if isinstance(value, torch.device):
        return CPU if value.type == "cuda" else value
    if isinstance(value, torch.Generator):
        return value if value.device == CPU else None
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CPU)
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype, device=CPU).set_(alias, *layout)


def gpus_of(*values):
    places = (value.device if isinstance(value, torch.Tensor) else value for value in tree_leaves(values))
    return [place for place in places if isinstance(place, torch.device) and place.type == "cuda"]


class Values(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not (gpus := gpus_of(args, kwargs)):
            return op(*args, **kwargs)
        if isinstance(op, HigherOrderOperator):  # of a compiled graph
            with self:
                return (op.py_kernels.get(_EXPLICIT) or op.py_kernels[_CUDA])(*args, **kwargs)
        packet = op.overloadpacket
        if op.namespace == "vitfast":
            with self:
                return op._op_dk(_EXPLICIT, *args, **kwargs)
        if op.namespace == "aten" and op.has_kernel_for_dispatch_key(
            _COMPOSITE
        ):  # as inference mode sends it
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if op.is_view or packet in _NO_KERNEL or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if packet in _INDEXING and not _only_fills(args):
            with self:
                args = args[0], _masks_as_positions(args[1]), *args[2:]

        if packet in _COMPILED_LATE:
            device.state.launches += 1
            return _filled(op, args, kwargs, args[0] if op._schema.is_mutable else None, gpus[0])
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        with _drawing_as(kwargs.get("generator"), gpus[0]) if is_random else nullcontext():
            with device.dry():
                results = op(*args, **kwargs)
            fill = functools.partial(_filled, op, args, kwargs, results, gpus[0])
            return results if graphs.postponed(fill) else fill()


@contextmanager
def off():
    """For work on the host's aliases, which needs no help."""
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


@contextmanager
def _drawing_as(generator, gpu):
    """The CPU's numbers follow from the state of the GPU's generator, and leave its own state alone."""
    if generator is None or generator.device == CPU:
        generator = torch.cuda.default_generators[gpu.index or 0]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
        yield


def _only_fills(args):
    """torch makes `x[mask] = 0` a fill, which needs no count of the mask."""
    return len(args) > 2 and args[2].is_cpu and args[2].numel() == 1


def _masks_as_positions(indices):
    """As torch does within the op, where it would read a count that no kernel wrote."""
    is_mask = [index is not None and index.dtype == torch.bool for index in indices]
    parts = (x.nonzero().unbind(1) if mask else [x] for x, mask in zip(indices, is_mask, strict=True))
    return [index for part in parts for index in part]


def _filled(op, args, kwargs, results, gpu):
    """`results`, with values. One whose size depends on values is made anew."""
    args, kwargs = tree_map(on_host, (args, kwargs))
    kwargs.pop("pin_memory", None)
    computed = op(*_as_the_cpu_takes(op.overloadpacket, args), **kwargs)
    if any(result.alias_info for result in op._schema.returns):
        return results

    def fill(values, result):
        if not isinstance(values, torch.Tensor):
            return values
        if result is None or result.shape != values.shape:
            result = torch.empty_like(values, device=gpu)
        on_host(result).copy_(values)
        return result

    if isinstance(computed, (tuple, list)):
        return type(computed)(map(fill, computed, results))
    return fill(computed, results)


def _as_the_cpu_takes(packet, args):
    """Some CUDA kernels mix float32 with half precision, where the CPU's want one dtype."""
    if packet in (aten._softmax, aten._log_softmax) and args[2]:
        return args[0].float(), args[1], False
    if packet in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        return *args[:3], args[0].dtype
    if packet is aten.native_layer_norm_backward and args[0].itemsize == 2:
        return [arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args]
    return args
