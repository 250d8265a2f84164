"""However a step is split among ranks and passes, every task ends where one process does."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.training import ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One launch of two ranks serves all the tests."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("ranks")):
        torch.manual_seed(0)
        ranks.write_inputs()
        with socket.create_server(("127.0.0.1", 0)) as free:
            world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
        world |= {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "tests.training.ranks"]
        started = [
            subprocess.Popen(command, env=os.environ | world | {"RANK": r, "LOCAL_RANK": r}) for r in "01"
        ]
        try:
            ranks.train_all("one", 1)
            ranks.train_all("passes", 2)
            ranks.run(f"{ranks.PREDICT} --device cpu --out one.json")
            assert [rank.wait() for rank in started] == [0, 0]
        finally:
            for rank in started:
                rank.kill()
    return folder


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("split", ["passes", "ranks", "both"])
@pytest.mark.parametrize("task", [*ranks.COMMANDS, "own"])
def test_a_split_run_equals_one_process(runs, task, split):
    found, expected = (runs / f"{task}-{name}" for name in (split, "one"))
    torch.testing.assert_close(
        *(load_file(x / "model.safetensors") for x in (found, expected)), atol=2e-6, rtol=0
    )
    assert read(found / "metrics.json") == pytest.approx(read(expected / "metrics.json"), abs=1e-5)


def test_gradients_are_averaged_once_a_step_in_its_last_pass(runs):
    assert read(runs / "rank-1.json")["reductions"] == [[1, True]] * (2 * 3 * len(ranks.COMMANDS))


def test_the_saved_model_has_the_score_that_was_reported(runs):
    task = ranks.Normalised()
    task.model.eval().load_state_dict(load_file(runs / "normalised/model.safetensors"))
    assert read(runs / "normalised/metrics.json")["sum"] == pytest.approx(task.model(task.data).sum().item())


def test_a_rank_waits_for_the_files_and_as_long_as_it_is_told(runs):
    report = read(runs / "rank-1.json")
    assert (report["written"], report["timeout"]) == (True, 321)


def test_ranks_share_out_a_prediction(runs):
    found, expected = (
        [x["best"] for x in read(runs / f"{name}.json")["text_to_image"]] for name in ("ranks", "one")
    )
    assert found == [[pytest.approx(image) for image in best] for best in expected]
