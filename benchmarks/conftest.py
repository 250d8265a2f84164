import re
from pathlib import Path

import pytest
import torch

from benchmarks import machine
from benchmarks.race import Race

RESULTS = Path(__file__).parent / "results"


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")
    parser.addoption("--tiny", action="store_true", help="rehearse every row, the GPU's too, at a tiny size")
    parser.addoption("--results", type=Path, help="default: this machine's file in benchmarks/results")


def pytest_collection_modifyitems(config, items):
    """A row is marked `cpu_row` or `gpu_row` if it belongs to one device."""
    other = "cpu_row" if config.getoption("device") == "cuda" else "gpu_row"
    if not config.getoption("tiny"):
        items[:] = [item for item in items if not item.get_closest_marker(other)]


def pytest_terminal_summary(terminalreporter, config):
    for measured in config._benchmarksession.benchmarks:
        if (row := measured.extra_info) and not config.getoption("tiny"):
            times = ", ".join(f"{runner} {ms} ms" for runner, ms in row["ms"].items())
            terminalreporter.write_line(
                f"{row['ratio']:6.2f}x  {row['name']}: {times}; floor {row['floor_ms']}"
            )


@pytest.fixture
def device(request):
    return request.config.getoption("device")


@pytest.fixture
def tiny(request):
    return request.config.getoption("tiny")


@pytest.fixture
def race(request, benchmark, device, tiny):
    torch.manual_seed(0)
    results = request.config.getoption("results")
    if results is None and not tiny:
        words = re.findall(r"[a-z0-9]+", machine.describe(device)["hardware"].lower())
        results = RESULTS / f"{'-'.join(words)}.json"
    return Race(benchmark, device, tiny, results, group=request.module.__doc__.splitlines()[0].rstrip("."))
