"""The tests marked `gpu` or `mock_gpu`, on the mock GPU. It is no GPU run: see tests/support/mock_gpu."""

import os
import re
import subprocess

import pytest

from tests.support import mock_gpu

TESTS = mock_gpu.ROOT / "tests"
OPS = [TESTS / "ops", TESTS / "cuda"]


@pytest.mark.slow
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "places", [OPS, [TESTS, *(f"--ignore={folder}" for folder in OPS)]], ids=["ops", "models and commands"]
)
def test_on_the_mock(monkeypatch, tmp_path, places):
    if obstacle := mock_gpu.obstacle():
        pytest.skip(obstacle)
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        monkeypatch.delenv(name)
    options = (
        "-q",
        "--tb=short",
        "--show-capture=stderr",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'mock'}",
    )
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    run = mock_gpu.run("-m", "pytest", *options, "-m", "(gpu or mock_gpu) and not hub", *places, **streams)
    assert run.returncode == 0, run.stdout[-20_000:]
    assert re.search(r"\d+ passed", run.stdout), "all were skipped"
