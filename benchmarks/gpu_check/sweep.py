"""Time other launch shapes beside those of vitfast/ops/_triton/table.py, in bf16, and name the fastest."""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

import vitfast
from benchmarks.gpu_check import write_json
from vitfast import ops
from vitfast._bench.measure import assert_agree, seconds
from vitfast._bench.work import with_gradients
from vitfast.ops._triton import table
from vitfast.ops._triton.device import Gpu, gpu_of

TABLE = "the table's"

Step = Callable[[], Any]  # an op, forward and backward


def attention_steps(batch: int, device: str, tiny: bool) -> dict[str, Step]:
    heads, (*lengths, padded) = (1, (3, 4)) if tiny else (12, (50, 197, 577, 178))
    visible = (torch.rand(batch, padded) < 0.5).index_fill(1, torch.tensor(0), True).to(device)
    offsets = torch.nn.functional.pad(visible.sum(1).cumsum(0), (1, 0)).int()

    def dense(length: int, **options: Any) -> Step:
        def attend(*tensors: torch.Tensor) -> torch.Tensor:
            return ops.attention(*(x.transpose(1, 2) for x in tensors), **options)

        return _step(attend, device, *[(batch, length, heads, 64)] * 3)

    packed = functools.partial(ops.attention_packed, q_offsets=offsets, dropout_p=0.1)
    return {
        **{f"{length} tokens": dense(length) for length in lengths},
        "key mask, dropout": dense(padded, attn_mask=visible[:, None, None], dropout_p=0.1),
        "packed, dropout": _step(packed, device, *[(int(offsets[-1]), heads, 64)] * 3),
    }


def patch_embed_steps(batch: int, device: str, tiny: bool) -> dict[str, Step]:
    side, patch, features = (4, 2, 16) if tiny else (224, 16, 768)
    shapes = (batch, 3, side, side), (features, 3, patch, patch), (features,), (1, 1, features)
    return {"ViT-B/16": _step(ops.patch_embed, device, *shapes, (1, 1 + (side // patch) ** 2, features))}


def add_layer_norm_steps(batch: int, device: str, tiny: bool) -> dict[str, Step]:
    norm = functools.partial(ops.add_layer_norm, dropout_p=0.1)
    return {
        f"{width} wide": _step(norm, device, *[(batch * (2 if tiny else 197), width)] * 2, (width,), (width,))
        for width in ((16,) if tiny else (768, 1024))
    }


def _step(op: Callable[..., Any], device: str, *shapes: tuple[int, ...]) -> Step:
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device).requires_grad_() for shape in shapes]
    return functools.partial(with_gradients, op, inputs, torch.randn_like(op(*inputs)))


class Sweep(NamedTuple):
    steps: Callable[[int, str, bool], dict[str, Step]]
    kernels: tuple[str, ...]  # each tries every candidate, and is timed apart
    operands: str
    candidates: list[Any]


SWEEPS = {
    "attention": Sweep(
        attention_steps,
        ("attention_forward", "attention_grad_q", "attention_grad_kv"),
        "half",
        [
            table.AttentionTiles(owned, streamed, edge, warps, stages)
            for owned, warps in [(64, 4), (128, 4), (128, 8)]
            for streamed, edge, stages in product((32, 64, 128), (0, 16), (2, 3))
        ],
    ),
    "patch_embed": Sweep(
        patch_embed_steps,
        ("patch_forward", "patch_grad_weight", "patch_grad_images"),
        "half",
        [
            table.ProductTiles(rows, columns, depth, warps, stages)
            for rows, columns, warps in [
                (64, 128, 4),
                (128, 128, 4),
                (128, 128, 8),
                (128, 256, 8),
                (256, 128, 8),
            ]
            for depth, stages in product((32, 64), (3, 4))
        ],
    ),
    "add_layer_norm": Sweep(
        add_layer_norm_steps,
        ("norm_forward", "norm_backward"),
        "any",
        [
            table.NormTiles(elements, warps, stages, waves)
            for elements, warps in [
                (1024, 1),
                (1024, 4),
                (2048, 2),
                (2048, 4),
                (4096, 4),
                (4096, 8),
                (8192, 8),
            ]
            for stages, waves in product((1, 3), (2, 4, 8))
        ],
    ),
}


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
        yield launches


@contextlib.contextmanager
def on_triton(device: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            from tests.support.interpreter import interpreting

            stack.enter_context(interpreting())
        stack.enter_context(vitfast.backend("triton"))
        yield


def compile_candidate(op: str, device: str, tiny: bool, tiles: Any) -> None:
    """Fills Triton's cache on disk. No batch size is compiled in. An error will be met again, and noted."""
    with contextlib.suppress(Exception), on_triton(device), launching_with(tiles, SWEEPS[op], device):
        for step in SWEEPS[op].steps(2, device, tiny).values():
            step()


def microseconds(launch: Step, device: str) -> float:
    if device == "cpu":
        return 1e6 * seconds(launch, device)
    return 1e3 * triton.testing.do_bench(launch, warmup=3, rep=15, return_mode="median")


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="+", choices=SWEEPS)
    parser.add_argument("--findings", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=1, help="processes that compile")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cpu is the interpreter")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    device, tiny = options.device, options.tiny
    candidates = {op: [None, *SWEEPS[op].candidates[: 1 if tiny else None]] for op in options.ops}

    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for op in options.ops:
            for tiles in candidates[op]:
                pool.submit(compile_candidate, op, device, tiny, tiles)

    best, times, too_large, failed = {}, {op: {} for op in options.ops}, [], {}
    with on_triton(device):
        for op in options.ops:
            sweep, expected = SWEEPS[op], {}
            steps = sweep.steps(1 if tiny else 256, device, tiny)
            for tiles in candidates[op]:
                name = TABLE if tiles is None else f"{type(tiles).__name__}{tuple(tiles)}"
                try:
                    times[op][name] = measure(tiles, sweep, steps, expected, device)
                except Exception as error:
                    if tiles is None:
                        raise
                    if isinstance(error, triton.OutOfResources):
                        too_large.append(name)
                    else:
                        failed[name] = f"{type(error).__name__}: {error}"[-1000:]
                best |= {kernel: fastest(kernel, sweep.operands, times[op]) for kernel in sweep.kernels}
                summary = [*best.values(), *(f"failed: {name}" for name in failed)]
                write_json(
                    options.findings,
                    {"summary": summary, "failed": failed, "too_large": too_large, "microseconds": times},
                )
    print(*summary, sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
