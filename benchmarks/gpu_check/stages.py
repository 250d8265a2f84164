"""The stages. Tests and benchmark suites are found, not listed, so new ones need no entry here."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SWEPT_OPS = ("attention", "patch_embed", "add_layer_norm", "attention_bias")

_PACKAGES = {
    "pytest_benchmark": "pytest-benchmark",
    "xdist": "pytest-xdist",
}  # where pip's name is not the module's
_PYTEST = ("-m", "pytest", "-p", "benchmarks.gpu_check.outcomes", "--findings={findings}", "--tb=short")
_MOST_WORKERS = 16  # each holds a CUDA context
_ONE_CORE_EACH = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
_SUITE_SHARES = {"attention": 2, "models": 2, "oscar": 2}


class Stage(NamedTuple):
    name: str
    arguments: Sequence[str]  # Python's. As it goes, it may write JSON to the files {findings} and {rows}.
    needs: Sequence[str] = ()
    environment: Mapping[str, str] = {}
    share: float = 1  # of the budget, beside the stages after it. Time that it does not use goes to them.

    def missing(self) -> list[str]:
        return [_PACKAGES.get(name, name) for name in self.needs if not _is_installed(name)]


def search_path() -> str:
    """An environment that was not activated still has its ninja."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])


def all_stages(rehearsal: bool) -> list[Stage]:
    """In a rehearsal, the build only parses its options, and a stage's parts share one process."""
    workers = 1 if rehearsal else min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    parse_only, size = (["--help"], ["--tiny"]) if rehearsal else ([], ["--device=cuda"])
    # Triton's compiler takes most of the tests' time, and uses one core.
    parallel = [f"--numprocesses={workers}", "--dist=worksteal", "--max-worker-restart=200"]
    tests = [*_PYTEST, "-m", "gpu and not hub", "--continue-on-collection-errors"]
    where = "tests/cuda/test_on_gpu.py" if rehearsal else "tests"  # collecting them all to skip them is slow
    suites = _suites(rehearsal)

    def in_parts(name: str, parts: Mapping[str, str], arguments: list[str], *needs: str) -> list[Stage]:
        if rehearsal:
            return [Stage(name, [*arguments, *parts.values()], needs)]
        return [
            Stage(f"{name}:{part}", [*arguments, argument], needs, share=_SUITE_SHARES.get(part, 1))
            for part, argument in parts.items()
        ]

    # The peers are compiled too, and slowly. This fills the caches on disk, for the rows to start warm.
    ahead = ["-m", "pytest", "--compile-only", *size, *parallel, "--benchmark-disable", *suites.values()]
    on_a_gpu = [
        Stage("selftest", ["-m", "vitfast", "selftest"], share=3),
        Stage("compile", ahead, ["pytest", "xdist", "pytest_benchmark"], _ONE_CORE_EACH, share=5),
    ]
    return [
        Stage(
            "build", ["setup.py", "build_ext", "--inplace", *parse_only], ["setuptools", "ninja"], share=99
        ),
        Stage("info", ["-m", "vitfast", "info"], share=2),
        *([] if rehearsal else on_a_gpu[:1]),
        Stage(
            "tests",
            [*tests, *(parallel if _is_installed("xdist") else []), where],
            ["pytest", "hypothesis", "triton"],
            _ONE_CORE_EACH,
            share=8,
        ),
        *([] if rehearsal else on_a_gpu[1:]),
        *in_parts("bench", suites, [*_PYTEST, "--results={rows}", *size], "pytest", "pytest_benchmark"),
        *in_parts(
            "sweep",
            {op: op for op in SWEPT_OPS},
            ["-m", "benchmarks.gpu_check.sweep", "--findings={findings}", f"--workers={workers}", *size],
            "triton",
        ),
    ]


def select(stages: list[Stage], names: Sequence[str]) -> list[Stage]:
    """A name is a stage, such as bench:attention, or stands for all its parts, such as bench."""
    by_stage = [(stage, {stage.name, stage.name.partition(":")[0]}) for stage in stages]
    if unknown := set(names).difference(*(known for _, known in by_stage)):
        listed = ", ".join(stage.name for stage in stages)
        raise ValueError(f"there is no stage {', '.join(sorted(unknown))}; the stages are {listed}")
    return [stage for stage, known in by_stage if not names or known.intersection(names)]


def _suites(rehearsal: bool) -> dict[str, str]:
    """Those with a GPU row, the most telling first. They are read, since an import takes seconds."""
    files = {
        path.stem.removeprefix("test_"): str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("benchmarks/test_*.py"))
        if rehearsal or re.search(r"\bgpu\(|\bgpu_row\b", path.read_text())
    }
    return dict(sorted(files.items(), key=lambda suite: -_SUITE_SHARES.get(suite[0], 1)))


def _is_installed(name: str) -> bool:
    return bool(shutil.which(name, path=search_path()) if name == "ninja" else importlib.util.find_spec(name))
