"""The CUDA kernels' own source, launchers included, on CPU threads under the sanitizers. See host/."""

import functools
import itertools
import os
import subprocess
from pathlib import Path

import pytest

HOST = Path(__file__).parent / "host"
CSRC = Path(__file__).parents[2] / "csrc"
FLAGS = "-std=c++20 -g1 -ffp-contract=off -fno-strict-aliasing -fno-sanitize-recover=all"
SANITIZERS = {"races": "-O1 -fsanitize=thread", "overruns": "-O0 -fsanitize=address,undefined"}
SOURCES = {
    "merge.cu": "merge",
    "prune.cu": "prune",
    "nms.cu": "nms",
    "ranking.cuh": "nms",
}  # and their checks

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def run_check(tmp_path_factory):
    @functools.cache
    def built(sanitizer):
        program = tmp_path_factory.mktemp("cuda") / sanitizer
        kernels = [CSRC / "cuda" / name for name in SOURCES if name.endswith(".cu")]
        compiler = f"{os.environ.get('CXX', 'c++')} {FLAGS} {SANITIZERS[sanitizer]} -x c++".split()
        sources = [*HOST.glob("*.cpp"), *kernels]
        subprocess.run([*compiler, f"-I{HOST}", f"-I{CSRC}", *sources, "-o", program], check=True)
        return program

    def run(sanitizer, *arguments):
        env = os.environ | {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
        command = [built(sanitizer), *arguments]
        # A barrier that only some threads reach would hang.
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)

    return run


@pytest.mark.parametrize(
    ("sanitizer", "check"),
    [*itertools.product(SANITIZERS, ["merge", "prune", "nms"]), ("overruns", "long_nms")],
)
def test_right_answers_and_no_report(run_check, sanitizer, check):
    run = run_check(sanitizer, check)
    assert (run.returncode, run.stderr) == (0, "")


BARRIERS = [
    f"{name}:{number}"
    for name in SOURCES
    for number, (line, after) in enumerate(
        itertools.pairwise((CSRC / "cuda" / name).read_text().splitlines()), 1
    )
    # Without the one before this test, only some threads return, and the rest hang at the next.
    if "__syncthreads()" in line and "before >= cut.ties" not in after
]


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_missing_barrier_is_reported(run_check, barrier):
    name = barrier.partition(":")[0]
    run = run_check("races", SOURCES[name], barrier)
    assert "ThreadSanitizer: data race" in run.stderr
    assert f"cuda/{name}:" in run.stderr
