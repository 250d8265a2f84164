"""A GPU kernel proves itself on the user's card before it is trusted.

At its first use, each variant runs on a miniature of the call, beside the reference. One that does not
compile, launch or agree is replaced by the reference. The verdicts are kept by _verdicts.py.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitfast.ops import _verdicts
from vitfast.ops._backends import announce_fallback
from vitfast.ops._forcing import requested
from vitfast.ops._torch_state import float32_precision, is_capturing

# Of the largest value. This looks for a broken kernel; `vitfast selftest` judges rounding.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_ALIGNMENT = 16  # of strides, in elements, and of addresses, in bytes: all that Triton compiles in of either


class Trial(NamedTuple):
    """How an op is put to the proof. The functions take the op's arguments."""

    op: str  # in KERNELS
    miniature: Callable[..., Sequence[Any]]  # small arguments of the same variant, with Samples for tensors
    stand_in: Callable[..., Any]  # fills the outputs, which come first, from the reference
    prepare: Callable[..., Sequence[Any]] = lambda *args: args  # mends what may not be random


class Sample(NamedTuple):
    """A tensor of random values, yet to be made."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] = (1,)
    offset: int = 0


def like(tensor: Tensor | None, *shape: int) -> Sample | None:
    """A sample of this shape, or of the tensor's own, for which Triton compiles the same code."""
    if tensor is None:
        return None
    shape, strides, extent = shape or tuple(tensor.shape), list(tensor.stride()), 1
    for dim in sorted(range(len(strides)), key=lambda dim: (strides[dim], -dim)):
        if strides[dim] % _ALIGNMENT == 0:
            strides[dim] = strides[dim] and extent + -extent % _ALIGNMENT
        elif strides[dim] > 1:
            strides[dim] = extent + (extent == 1 or extent % _ALIGNMENT == 0)
        extent = max(extent, strides[dim] * shape[dim])
    return Sample(shape, tensor.dtype, tuple(strides), int(tensor.data_ptr() % _ALIGNMENT > 0))


def verdict(
    name: str, trial: Trial, run: Callable[..., Any], args: Sequence[Any], device: torch.device
) -> bool | None:
    """Whether the kernel may serve a call. None within a capture, where an unknown one cannot be tried.

    Args:
        run: takes the op's arguments, and returns its outputs from the kernel.
    """
    if os.environ.get("VITFAST_VERIFY") == "0" or requested():
        return True
    miniature, card = trial.miniature(*args), _verdicts.on_card(device)
    variant = f"{name}{tuple(miniature)} {float32_precision()}"
    if not card.has_tried(variant):
        if is_capturing():
            return None
        card.note(trial.op, variant, _fault(trial, run, miniature, device))
    if fault := card.fault_of(variant):
        announce_fallback(f"a variant of {name} failed its check on {card}, so the reference serves: {fault}")
    return not fault


def _fault(trial: Trial, run: Callable[..., Any], miniature: Sequence[Any], device: torch.device) -> str:
    def arguments() -> Sequence[Any]:
        return trial.prepare(*_made(list(miniature), torch.Generator().manual_seed(0), device))

    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            ours, theirs = arguments(), _widened(arguments())
            outputs = run(*ours)
            trial.stand_in(expected := _widened(outputs), *theirs)
            found = list(_tensors([outputs, ours]))  # with the arguments, since some ops work in place
            dtypes = {tensor.dtype for tensor in found} | {
                torch.float16 if float32_precision() == "tf32" else None
            }
            tolerance = max(_TOLERANCE.get(dtype, 0.0) for dtype in dtypes)  # type: ignore[arg-type]
            pairs = zip(found, _tensors([expected, theirs]), strict=True)
            return "" if all(_agree(*pair, tolerance) for pair in pairs) else "its answer is wrong"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[-500:]}"


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if not found.is_floating_point():
        return torch.equal(found, expected)
    if expected.isnan().all():  # it is the kernel's own note for its backward pass, or empty
        return True
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1))


def _made(value: Any, generator: torch.Generator, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_made(item, generator, device) for item in value]
    if not isinstance(value, Sample):
        return value
    shape, dtype, strides, offset = value
    size = 1 + offset + sum(length * stride for length, stride in zip(shape, strides, strict=True))
    values = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
    if not dtype.is_floating_point:
        values = values > -0.5 if dtype == torch.bool else values.view(torch.int32)
    return values.to(device, dtype).as_strided(shape, strides, offset)


def _widened(value: Any) -> Any:
    """A copy, with float64 for float32, which torch's own kernels may round to TF32."""
    if isinstance(value, (list, tuple)):
        return [_widened(item) for item in value]
    if isinstance(value, Tensor):
        return value.double() if value.dtype == torch.float32 else value.clone()
    return value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
