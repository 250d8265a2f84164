"""The pytest plugin with which tests marked `gpu` run on the mock. tests/conftest.py loads it there.

vitfast takes the route that it takes on a card, up to the launch. Its CPU kernels then write the values.
"""

import functools
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.mock_gpu import device, graphs, values
from vitfast import _C
from vitfast.ops import _backends, _library, _torch_state


def pytest_addoption(parser):
    parser.addoption("--compile-kernels", action="store_true", help="compile every Triton launch; it is slow")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("real_gpu"):
        pytest.skip(f"the mock GPU cannot show {marker.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if not item.get_closest_marker("gpu"):
        return (yield)
    with ExitStack() as stack:
        for owner, name, replacement in _replacements():
            stack.enter_context(mock.patch.object(owner, name, replacement))
        if not item.config.getoption("compile_kernels"):
            stack.enter_context(triton.knobs.runtime.scope())
            triton.knobs.runtime.jit_cache_hook = count_and_skip
        stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH))
        stack.enter_context(values.Values())
        return (yield)


def _replacements():
    yield torch.cuda, "CUDAGraph", graphs.Graph
    yield torch.cuda, "graph", graphs.capture
    yield torch.cuda, "is_current_stream_capturing", graphs.is_capturing
    yield _torch_state, "_dispatch_modes", _other_modes
    yield _backends, "_cuda_problem", lambda: None  # the extension's runtime is static, so it sees no mock
    for op in ("gradient_mask", "nms"):
        yield _library.kernels(f"vitfast.ops._{op}", "native"), "run_on_device", _run_on_device
    for op in ("attention", "add_layer_norm", "patch_embed"):
        on_gpu, on_cpu = (_library.kernels(f"vitfast.ops._{op}", name) for name in ("triton", "native"))
        for name in ("forward", "backward", "bias_backward")[: 3 if op == "attention" else 2]:
            launcher, cpu_kernel = getattr(on_gpu, name), getattr(on_cpu, name)
            if (op, name) == ("add_layer_norm", "backward"):
                cpu_kernel = functools.partial(_with_float32_sums, cpu_kernel)
            yield on_gpu, name, functools.partial(_launch, launcher, cpu_kernel)


def _with_float32_sums(backward, *args):
    backward(*args[:-1], sums := args[-1].float())
    args[-1].copy_(sums)


def _other_modes():
    return sum(not isinstance(mode, values.Values) for mode in _get_current_dispatch_mode_stack())


def count_and_skip(**_):
    device.state.launches += 1
    return True


def _launch(launcher, cpu_kernel, *args):
    assert _on_one_device(args), "a kernel was given tensors of two devices"
    launcher(*args)
    _write(cpu_kernel, *args)


def _run_on_device(tensor, kernel, *args):
    if tensor.is_cpu:
        return kernel(*args, torch.get_num_threads())
    if kernel is _C.merge_if_plain:  # it declines what it cannot take, and its last tensor is the host's
        if graphs.is_capturing() or not _on_one_device(args[:-1]):
            return False
    else:
        assert _on_one_device(args), "a kernel was given tensors of two devices"
    device.state.launches += 1
    return _write(kernel, *args, torch.get_num_threads())


def _on_one_device(args):
    return len({leaf.device for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}) == 1


def _write(kernel, *args):
    def write():
        with values.off():
            return kernel(*tree_map(values.on_host, args))

    return None if graphs.postponed(write) else write()
