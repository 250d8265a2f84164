"""A pytest plugin that saves each outcome at once, so that a run which is stopped still tells what it saw."""

import os
from collections import Counter
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import write_json

TRACEBACK_KEPT = 3000  # characters, from the end
FAILURES_IN_SUMMARY = 20


def pytest_addoption(parser):
    parser.addoption("--findings", type=Path, required=True)


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Worker() if is_worker else Outcomes(config.getoption("findings")))


class Outcomes:
    def __init__(self, path):
        self.path, self.passed, self.skipped, self.failed = path, 0, Counter(), {}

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
        write_json(
            self.path,
            {"summary": summary, "passed": self.passed, "skipped": self.skipped, "failed": self.failed},
        )


class Worker:
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self):
        """After a bad access every CUDA call of the process fails. Leave, and xdist starts a new worker."""
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
