"""Time other launch shapes beside those of vitfast/ops/_triton/table.py, and name the fastest.

Attention also races torch's kernels, which serve models wherever the table records no win.
"""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

import vitfast
from benchmarks.gpu_check import against_torch, read_json, write_json
from benchmarks.gpu_check.candidates import SWEEPS, Step, Sweep
from vitfast._bench.measure import assert_agree, seconds
from vitfast.ops._signatures import forget
from vitfast.ops._triton import table
from vitfast.ops._triton.device import Gpu, gpu_of

TABLE = "the table's"


@contextlib.contextmanager
def launching_with(tiles: Any, sweep: Sweep, device: str) -> Iterator[dict[str, Step]]:
    """Put `tiles` in the table, unless it is None. Gives a way to repeat each kernel's latest launch."""
    architecture, launches, launch = gpu_of(torch.device(device)).architecture, {}, Gpu.launch
    entries = {} if tiles is None else {(kernel, sweep.operands): tiles for kernel in sweep.kernels}

    def note(gpu: Gpu, kernel: Any, *arguments: Any, **options: Any) -> None:
        launches[kernel.__name__] = functools.partial(launch, gpu, kernel, *arguments, **options)
        launches[kernel.__name__]()

    with (
        mock.patch.dict(table.OVERRIDES, {architecture: table.OVERRIDES.get(architecture, {}) | entries}),
        mock.patch.object(Gpu, "launch", note),
    ):
        forget()
        yield launches
    forget()


@contextlib.contextmanager
def on_triton(device: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            from tests.support.interpreter import interpreting

            stack.enter_context(interpreting())
        stack.enter_context(vitfast.backend("triton"))
        yield


def compile_candidate(op: str, operands: str, device: str, tiny: bool, tiles: Any) -> None:
    """Fills Triton's cache on disk. No batch size is compiled in. An error will be met again, and noted."""
    sweep = next(sweep for sweep in SWEEPS[op] if sweep.operands == operands)
    with contextlib.suppress(Exception), on_triton(device), launching_with(tiles, sweep, device):
        for step in sweep.steps(2, device, tiny).values():
            step()


def microseconds(launch: Step, device: str) -> float:
    if device == "cpu":
        return 1e6 * seconds(launch, device)
    return 1e3 * triton.testing.do_bench(launch, warmup=1, rep=6, return_mode="median")


def measure(tiles: Any, sweep: Sweep, steps: dict[str, Step], expected: dict[str, Any], device: str) -> Any:
    """Microseconds by kernel and step. The answers must be `expected`, which the first call fills."""
    times: dict[str, dict[str, float]] = {kernel: {} for kernel in sweep.kernels}
    for name, step in steps.items():
        torch.manual_seed(0)
        with launching_with(tiles, sweep, device) as launches:
            answers = step()
        assert_agree(answers, expected.setdefault(name, answers))
        for kernel in sweep.kernels:
            times[kernel][name] = round(microseconds(launches[kernel], device), 1)
    return times


def fastest(kernel: str, operands: str, times: dict[str, Any]) -> str:
    """A line for the table: the best candidate by its geometric mean over the steps."""
    means = {tiles: statistics.geometric_mean(found[kernel].values()) for tiles, found in times.items()}
    best = min(means, key=means.__getitem__)
    if best == TABLE:
        return f"# {kernel}: no candidate beats the table"
    return f'("{kernel}", "{operands}"): {best},  # {means[TABLE] / means[best]:.2f}x as fast as the table'


def name_of(tiles: Any) -> str:
    return TABLE if tiles is None else f"{type(tiles).__name__}{tuple(tiles)}"


class Findings:
    """Saved after each candidate. Those that a run has already saved there are not tried again."""

    def __init__(self, path: Path) -> None:
        self.path, earlier = path, read_json(path)
        self.times, self.failed = earlier.get("microseconds", {}), earlier.get("failed", {})
        self.too_large, self.summary = earlier.get("too_large", []), earlier.get("summary", [])
        self.races: dict[str, dict[str, against_torch.Times]] = earlier.get("races", {})
        self.best: dict[tuple[str, str], str] = {}

    def lacks(self, title: str, tiles: Any) -> bool:
        """The table's own tiles are always run, for the answers that the others must give."""
        name = name_of(tiles)
        tried = name in self.times.get(title, {}) or f"{title}: {name}" in [*self.failed, *self.too_large]
        return tiles is None or not tried

    def add(self, title: str, sweep: Sweep, tiles: Any, measure: Step) -> None:
        times, name = self.times.setdefault(title, {}), name_of(tiles)
        try:
            times[name] = measure()
        except Exception as error:
            if tiles is None:
                raise
            if isinstance(error, triton.OutOfResources):
                self.too_large.append(f"{title}: {name}")
            else:
                self.failed[f"{title}: {name}"] = f"{type(error).__name__}: {error}"[-1000:]
        self.best |= {(kernel, title): fastest(kernel, sweep.operands, times) for kernel in sweep.kernels}
        self.save()

    def add_races(self, device: str, tiny: bool) -> None:
        architecture = gpu_of(torch.device(device)).architecture
        timer = functools.partial(microseconds, device=device)
        for packed in against_torch.layouts(device):
            times = self.races.setdefault(title := "packed" if packed else "padded", {})
            for length in (4,) if tiny else against_torch.LENGTHS:
                if str(length) not in times:
                    times[str(length)] = against_torch.race(packed, 2 if tiny else 256, length, device, timer)
                self.best["LONGEST_WIN", title] = against_torch.line(architecture, packed, times)
                self.save()

    def save(self) -> None:
        self.summary = [*self.best.values(), *(f"failed: {name}" for name in self.failed)]
        found = {"failed": self.failed, "too_large": self.too_large, "microseconds": self.times}
        write_json(self.path, {"summary": self.summary, "races": self.races, **found})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="+", choices=SWEEPS)
    parser.add_argument("--findings", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=1, help="processes that compile")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cpu is the interpreter")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    device, tiny, findings = options.device, options.tiny, Findings(options.findings)

    with (
        ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool,
        on_triton(device),
    ):
        for op in options.ops:
            if op == "attention":
                findings.add_races(device, tiny)
            for sweep in SWEEPS[op][: 1 if tiny else None]:
                title, candidates = f"{op}, {sweep.operands}", sweep.candidates[: 1 if tiny else None]
                left = [tiles for tiles in (None, *candidates) if findings.lacks(title, tiles)]
                if device == "cuda":
                    list(
                        pool.map(functools.partial(compile_candidate, op, sweep.operands, device, tiny), left)
                    )
                steps, expected = sweep.steps(1 if tiny else 256, device, tiny), {}
                for tiles in left:
                    timed = functools.partial(measure, tiles, sweep, steps, expected, device)
                    findings.add(title, sweep, tiles, timed)
    print(*findings.summary, sep="\n")
    return int(bool(findings.failed))


if __name__ == "__main__":
    sys.exit(main())
