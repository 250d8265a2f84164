"""The first-use check: a GPU kernel proves itself on the user's card before it is trusted.

Each variant runs on a miniature of the call, beside the reference. One that does not compile, launch or agree
is replaced by the reference. Verdicts are kept on disk, for one model of card and one set of versions.
"""

import contextlib
import fcntl
import functools
import hashlib
import io
import json
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from vitfast.ops._torch_state import float32_precision, is_capturing

# Of the largest value. This looks for a broken kernel; `vitfast selftest` judges rounding.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_ALIGNMENT = 16  # of strides, in elements, and of addresses, in bytes: all that Triton compiles in of either
_PACKAGE = Path(__file__).parents[1]

failed_ops: set[str] = set()  # those of which this process has had a kernel replaced


class Trial(NamedTuple):
    """How an op is checked. The functions take the op's arguments."""

    op: str  # in KERNELS
    miniature: Callable[..., Sequence[object]]  # small arguments of one variant, with Samples for tensors
    stand_in: Callable[..., object]  # fills the outputs, which come first, from the reference
    prepare: Callable[..., Sequence[object]] = lambda *args: args  # mends what may not be random
    fixed_sizes: Callable[..., Hashable] = lambda *args: None  # those that its kernels have compiled in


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


class Verdict(NamedTuple):
    op: str
    fault: str  # empty for a pass
    is_final: bool  # otherwise each process tries the kernel again, since the cause may have been mended


class Card:
    """The verdicts on one model of GPU: a file for each variant, which is locked during its check."""

    def __init__(self, name: str) -> None:
        triton = "".join(f", Triton {found.version}" for found in metadata.distributions(name="triton"))
        self.description = f"{name} (torch {torch.__version__}{triton})"
        kernels = sorted([*_PACKAGE.glob("ops/*/*.py"), *_PACKAGE.glob("_C*")])
        build = [(file.stat().st_size, file.stat().st_mtime_ns) for file in kernels]
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.folder = Path(cache, "vitfast", f"checks-{_digest(f'{self.description}{build}')}")
        self.verdicts: dict[str, Verdict] = {}  # those that this process has needed, by variant

    def __str__(self) -> str:
        return self.description

    def fault_of(
        self,
        name: str,
        trial: Trial,
        run: Callable[..., object],
        args: Sequence[object],
        device: torch.device,
    ) -> str | None:
        """Why the kernel may not serve a call, or "". None within a capture, where none can be tried.

        Args:
            run: takes the op's arguments, and returns its outputs from the kernel.
        """
        miniature = trial.miniature(*args)
        variant = f"{name}{tuple(miniature)} {float32_precision()}"
        if variant not in self.verdicts:
            path = self.folder / f"{_digest(variant)}.json"
            with _locked(path) as file:
                if (verdict := _parsed(file.read())) is None or not verdict.is_final:
                    if is_capturing():
                        return None
                    # This is what the next process finds, if the kernel ends this one or its CUDA context.
                    fatal = f"a process ended while trying it; delete {path} to try it again"
                    _write(file, Verdict(trial.op, fatal, True))
                    verdict = _tried(trial, run, miniature, device, file)
            self.verdicts[variant] = verdict
            if verdict.fault:
                failed_ops.add(trial.op)
        return self.verdicts[variant].fault

    def summary(self, op: str) -> str:
        found = (_parsed(path.read_text()) for path in sorted(self.folder.glob("*.json")))
        faults = [verdict.fault for verdict in found if verdict and verdict.op == op]
        failed = [fault for fault in faults if fault]
        passed = f"variants that passed their check here: {len(faults) - len(failed)}"
        return passed + (f"; replaced by the reference: {len(failed)} ({failed[-1]})" if failed else "")


_card = functools.cache(Card)


def on_card(device: torch.device) -> Card:
    return _card(torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[str]]:
    """Ranks that start together take turns, so none reads another's unfinished check as a fatal one."""
    with contextlib.ExitStack() as stack:
        file: IO[str]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+"))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child would keep it past the closing
            file.seek(0)
        except OSError:  # a home that is read-only costs a check in each process
            file = io.StringIO()
        yield file


def _parsed(text: str) -> Verdict | None:
    try:
        return Verdict(*json.loads(text))
    except (ValueError, TypeError):  # what cannot be read is checked again
        return None


def _write(file: IO[str], verdict: Verdict | None) -> None:
    with contextlib.suppress(OSError):
        file.seek(0)
        file.truncate()
        file.write(json.dumps(verdict))
        file.flush()


def _tried(
    trial: Trial, run: Callable[..., object], miniature: Sequence[object], device: torch.device, file: IO[str]
) -> Verdict:
    try:
        _wait_for(device)  # an error of earlier work is not this kernel's
        fault = _fault(trial, run, miniature, device)
    except BaseException:  # nor is an interruption, or a full memory
        _write(file, None)
        raise
    try:
        _wait_for(device)
    except RuntimeError as error:
        _write(file, Verdict(trial.op, f"it broke the CUDA context: {fault or error}", True))
        raise RuntimeError(
            f"a kernel of {trial.op} broke the CUDA context during its first-use check. Start the program "
            "again: the reference will serve in its place"
        ) from error
    _write(file, verdict := Verdict(trial.op, fault, not fault))
    return verdict


def _wait_for(device: torch.device) -> None:
    """It raises for as long as the CUDA context is broken."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _fault(
    trial: Trial, run: Callable[..., object], miniature: Sequence[object], device: torch.device
) -> str:
    def arguments() -> Sequence[object]:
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


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
