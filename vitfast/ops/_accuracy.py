"""What it means for a kernel to be right. The test suite and `vitfast selftest` both judge by this."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vitfast.ops._forcing import backend

Case = tuple[str, Callable[[], None]]  # a name, and a check that raises if it fails

# Eager's own error can be zero. This much is always allowed, relative to the largest exact value or to 1.
ROUNDING_FLOOR = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def check_against_reference(op: Callable[..., Any], **arguments: Any) -> None:
    """Raise AssertionError unless the outputs and gradients of `op(**arguments)` are close to float64's.

    Close is at most twice the error of the reference in the same dtype, plus the rounding floor.
    """
    ours = _outputs_and_gradients(op, arguments)
    with backend("reference"), _without_onednn():
        eager = _outputs_and_gradients(op, arguments)
        exact = _outputs_and_gradients(op, {name: _widened(value) for name, value in arguments.items()})

    dtypes = [value.dtype for value in arguments.values() if isinstance(value, Tensor)]
    floor = max(ROUNDING_FLOOR.get(dtype, 0) for dtype in dtypes + [value.dtype for value in eager.values()])
    for name, result in ours.items():
        found, expected = (result.dtype, result.shape), (eager[name].dtype, eager[name].shape)
        if found != expected:
            raise AssertionError(f"{name} is {found}, not {expected}")
        if result.numel():
            error, eager_error = ((value - exact[name]).abs().max() for value in (result, eager[name]))
            allowed = 2 * eager_error + floor * exact[name].abs().max().clamp(min=1)
            if not error <= allowed:
                raise AssertionError(f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed")


def check_exactly(device: torch.device, op: Callable[..., Any], *arguments: Any) -> None:
    """Raise AssertionError unless `op` gives on `device` just what its reference gives on the CPU."""

    def run_on(place: torch.device | str) -> Any:
        return op(*(x.to(place, copy=True) if isinstance(x, Tensor) else x for x in arguments))

    ours = run_on(device)
    with backend("reference"):
        torch.testing.assert_close(ours, run_on("cpu"), atol=0, rtol=0, check_device=False)


@contextmanager
def _without_onednn() -> Iterator[None]:
    """With AMX, its bf16 products can give NaN for finite inputs, and so are no yardstick."""
    mkldnn: Any = torch.backends.mkldnn
    usual, mkldnn.enabled = mkldnn.enabled, False
    try:
        yield
    finally:
        mkldnn.enabled = usual


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return torch.float64 if isinstance(value, torch.dtype) else value


def _outputs_and_gradients(op: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Tensor]:
    torch.manual_seed(0)  # one dropout mask for every run
    outputs = op(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    inputs = {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}
    if inputs:
        # Drawn in bf16, so that every dtype holds the same values.
        upstream = [torch.randn(output.shape, dtype=torch.bfloat16).to(output) for output in outputs]
        grads = torch.autograd.grad(outputs, list(inputs.values()), upstream)
        results |= {f"the gradient of {name}": grad for name, grad in zip(inputs, grads, strict=True)}
    return results


def case(
    name: str,
    op: Callable[..., Any],
    device: torch.device,
    shapes: Mapping[str, tuple[int, ...]],
    **options: Any,
) -> Iterator[Case]:
    """`op` on random tensors of these shapes, in each dtype."""
    for dtype in ROUNDING_FLOOR:
        tensors = {
            key: torch.randn(shape).to(device, dtype).requires_grad_() for key, shape in shapes.items()
        }
        yield f"{name}, {dtype}", functools.partial(check_against_reference, op, **tensors, **options)
