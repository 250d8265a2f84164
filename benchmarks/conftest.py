import re
import time
from pathlib import Path

import pytest
import torch

from benchmarks import machine
from benchmarks.race import Race
from benchmarks.results import Recorder

RESULTS = Path(__file__).parent / "results"
START, SUMMARY = time.monotonic(), pytest.StashKey[list[str]]()
CHEAPEST_FIRST = [  # by the time that a suite takes for each of its results
    *("host_time", "attention", "nms", "mock_gpu", "worker", "memory", "add_layer_norm", "patch_embed"),
    *("search", "serving", "gradient_mask", "models", "oscar", "vit_bert", "vinvl", "precision", "families"),
]


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")
    parser.addoption("--tiny", action="store_true", help="rehearse every row, the GPU's too, at a tiny size")
    parser.addoption("--results", type=Path, help="default: this machine's file in benchmarks/results")
    parser.addoption("--compile-only", action="store_true", help="run each side of a row once; time nothing")
    parser.addoption("--minutes", type=float, help="after which no more rows are started")


def pytest_configure(config):
    config.stash[SUMMARY] = []
    config.addinivalue_line("markers", "readme_row: a benchmark whose result the README shows")


def pytest_collection_modifyitems(config, items):
    """A row is marked `cpu_row` or `gpu_row` if it belongs to one device."""
    other = "cpu_row" if config.getoption("device") == "cuda" else "gpu_row"
    if not config.getoption("tiny"):
        items[:] = sorted((item for item in items if not item.get_closest_marker(other)), key=urgency)


def urgency(item):
    """The README's rows, then those with a target, then the rest. Among each, the cheapest come first."""
    has_target = not hasattr(item, "callspec") or item.callspec.params.get("reach", 1) is not None
    suite = item.path.stem.removeprefix("test_")
    cost = CHEAPEST_FIRST.index(suite) if suite in CHEAPEST_FIRST else len(CHEAPEST_FIRST)
    return not item.get_closest_marker("readme_row"), not has_target, cost


def pytest_runtest_setup(item):
    if (minutes := item.config.getoption("minutes")) and time.monotonic() - START > 60 * minutes:
        pytest.skip(f"{minutes:g} minutes have passed")


def pytest_terminal_summary(terminalreporter, config):
    for line in [] if config.getoption("tiny") else config.stash[SUMMARY]:
        terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def tiny(request):
    return request.config.getoption("tiny")


@pytest.fixture
def record(request, device, tiny):
    torch.manual_seed(0)
    path = request.config.getoption("results")
    if path is None and not (tiny or request.config.getoption("compile_only")):
        words = re.findall(r"[a-z0-9]+", machine.describe(device)["hardware"].lower())
        path = RESULTS / f"{'-'.join(words)}.json"
    group = request.module.__doc__.splitlines()[0].rstrip(".")
    return Recorder(path, device, group, request.config.stash[SUMMARY])


@pytest.fixture
def race(request, benchmark, device, tiny, record):
    return Race(benchmark, device, tiny, record, request.config.getoption("compile_only"))
