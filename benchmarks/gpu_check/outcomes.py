"""A pytest plugin that saves each outcome at once, so that a run which is stopped still tells what it saw."""

import os
import zlib
from collections import Counter
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import read_json, write_json

TRACEBACK_KEPT = 3000  # characters, from the end
FAILURES_IN_SUMMARY = 20


def pytest_addoption(parser):
    parser.addoption("--findings", type=Path, required=True)


def _short(name):
    return f"{zlib.crc32(name.encode()):x}"


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Worker() if is_worker else Outcomes(config.getoption("findings")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Every test once before any test's second case, and none that a stopped run has finished."""
    earlier = config.getoption("findings").with_name(
        "earlier.json"
    )  # which, unlike the findings, stays still
    finished = set(read_json(earlier).get("finished", "").split())
    items[:] = [item for item in items if _short(item.nodeid) not in finished]
    seen = Counter()

    def turn(item):
        seen[test := item.nodeid.partition("[")[0]] += 1
        return seen[test]

    items.sort(key=turn)


class Outcomes:
    def __init__(self, path):
        earlier = read_json(path)
        self.path, self.passed, self.failed = path, earlier.get("passed", 0), earlier.get("failed", {})
        self.skipped, self.finished = Counter(earlier.get("skipped")), earlier.get("finished", "")

    def pytest_collectreport(self, report):
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.failed.setdefault(report.nodeid, report.longreprtext[-TRACEBACK_KEPT:].splitlines())
        elif report.skipped:
            self.skipped[getattr(report, "wasxfail", None) or str(report.longrepr[-1])] += 1
        elif report.when == "call":
            self.passed += 1
        else:
            return
        counts = f"{self.passed} passed, {len(self.failed)} failed, {self.skipped.total()} skipped"
        summary = [counts, *(f"failed: {name}" for name in list(self.failed)[:FAILURES_IN_SUMMARY])]
        self.finished += f" {_short(report.nodeid)}"
        found = {"passed": self.passed, "skipped": self.skipped, "failed": self.failed}
        write_json(self.path, {"summary": summary, **found, "finished": self.finished})


class Worker:
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self):
        """After a bad access every CUDA call of the process fails. Leave, and xdist starts a new worker."""
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
