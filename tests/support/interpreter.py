"""Runs Triton kernels on CPU tensors, in its interpreter. This patches private APIs, so it is for tests only.

As shipped, the interpreter computes bf16 on its raw bits, reads zeros where a GPU reads anything, lets a
kernel touch any address, and must be chosen before Triton is imported. All of that is mended here.
"""

import dataclasses
import functools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import JITFunction, interpreter

from vitfast.ops import _backends
from vitfast.ops._triton import table

Handle = interpreter.TensorHandle


@contextmanager
def interpreting():
    builder = interpreter.interpreter_builder
    # Most tests are in float32, whose own tiles are small and slow to interpret. They get those of bf16.
    tiles = {
        (kernel, operands.replace("half", "ieee")): table.tiles_for(kernel, operands, 90)
        for kernel, operands in table.COMMON
        if operands.startswith("half")
    }
    with (
        mock.patch.dict(table.OVERRIDES[90], tiles),
        triton_takes_cpu_tensors(),
        mock.patch.multiple(JITFunction, run=_launch, __call__=_call_helper),
        mock.patch.multiple(interpreter.InterpreterBuilder, **_MENDED),
        mock.patch.object(interpreter, "_patch_lang", _patch_language),
        # Its check for int32 overflow triples the cost of index arithmetic, and reports only in debug mode.
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield


def triton_takes_cpu_tensors():
    unavailable = _backends._unavailable

    def unless_triton(op, name, device):
        has_kernel = name == "triton" and name in _backends.KERNELS[op].values()
        return None if has_kernel else unavailable(op, name, device)

    return mock.patch.object(_backends, "_unavailable", unless_triton)


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _call_helper(helper, *arguments, **options):
    return _interpreted(helper.fn).rewrite()(*arguments, **options)


def _launch(kernel, *arguments, **options):
    _extents[:] = _extents_of(arguments)
    with np.errstate(all="ignore"):  # a GPU overflows in silence, and kernels rely on that
        _interpreted(kernel.fn).run(*arguments, **options)


def _patch_language(kernel, patch=interpreter._patch_lang):
    """Once for a launch, so for `tl.core` too: helpers such as `tl.sum` are written against it."""
    scope = patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))  # 3.6 with numpy 2.4
    return scope


_extents = []  # the first and last address of each tensor in the current launch


def _extents_of(arguments):
    for value in arguments:
        if isinstance(value, tuple):
            yield from _extents_of(value)
        elif isinstance(value, torch.Tensor) and value.numel():
            last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            yield value.data_ptr(), value.data_ptr() + last * value.itemsize


def _check_bounds(pointers, mask):
    addresses = pointers.data[mask.data.astype(bool)]
    if addresses.size:
        low, high = addresses.min(), addresses.max()
        assert any(first <= low and high <= last for first, last in _extents), "an access out of bounds"


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _load(builder, pointers, mask, other, *rest):
    _check_bounds(pointers, mask)
    assert other is not None or mask.data.all(), "a masked load without `other` is undefined on a GPU"
    return _SHIPPED["create_masked_load"](builder, pointers, mask, other, *rest)


def _store(builder, pointers, values, mask, *rest):
    _check_bounds(pointers, mask)
    return _SHIPPED["create_masked_store"](builder, pointers, values, mask, *rest)


def _cast(builder, source, dtype):
    if dtype.scalar != tl.bfloat16:
        return _SHIPPED["cast_impl"](builder, _widen(source), dtype)
    rounded = torch.from_numpy(np.array(_widen(source).data, np.float32)).bfloat16()
    return Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(builder, a, b, total, *options):
    """On a GPU a sum does not depend on the tile's shape. In float32 BLAS it does, so this rounds once."""
    exact = _widen(a).data.astype(np.float64) @ _widen(b).data.astype(np.float64) + total.data
    return Handle(exact.astype(total.data.dtype), total.dtype.scalar)


def _fma(builder, a, b, addend):
    """Rounded once. No other product is fused with a sum: `Gpu.launch` forbids it."""
    return Handle((a.data.astype(np.float64) * b.data + addend.data).astype(np.float32), tl.float32)


def _arithmetic(builder, left, right, op):
    assert left.dtype.scalar != tl.bfloat16, "bf16 is for loads, stores and `tl.dot`: convert it to float32"
    return _SHIPPED["binary_op"](builder, left, right, op)


_MENDED = {
    "create_masked_load": _load,
    "create_masked_store": _store,
    "cast_impl": _cast,
    "create_dot": _dot,
    "create_fma": _fma,
    "binary_op": _arithmetic,
}
_SHIPPED = {name: getattr(interpreter.InterpreterBuilder, name) for name in _MENDED}
