import json
import shutil
import time
from pathlib import Path

import pytest
import torch

from benchmarks import machine, race, report, results
from benchmarks.race import Entry, Race

VERSION_1 = Path(__file__).parents[1] / "data" / "v1" / "benchmark-results.json"


class Track:
    """A clock that only the runners move."""

    def __init__(self):
        self.now, self.calls = 0.0, {}

    def runner(self, name, *durations):
        def work():
            count = self.calls[name] = self.calls.get(name, 0) + 1
            self.now += durations[count % len(durations)]
            return torch.ones(1)

        return work


@pytest.fixture
def track(monkeypatch):
    track = Track()
    monkeypatch.setattr(time, "perf_counter", lambda: track.now)
    monkeypatch.setattr(time, "monotonic", lambda: track.now)
    monkeypatch.setattr(machine, "wait_until_idle", lambda: None)
    monkeypatch.setattr(machine, "multiply_add_rate", lambda device, dtype: 1e9)
    return track


class Rounds:
    """As much of pytest-benchmark's fixture as a race uses. The real one turns itself off under xdist."""

    def pedantic(self, target, setup, rounds):
        for _ in range(rounds):
            setup(), target()


@pytest.fixture
def run(tmp_path):
    return Race(Rounds(), "cpu", False, results.Recorder(tmp_path / "results.json", "cpu", "Suite", []))


def test_the_ratio_is_to_the_fastest_peer_and_a_slow_one_drops_out(track, run):
    row = run("row", track.runner("ours", 0.1), {"a": track.runner("a", 0.9), "b": track.runner("b", 0.2)})
    assert (row["ratio"], row["spread"], results.fastest_peer(row)) == (2, [2, 2], "b")
    assert track.calls["a"] < track.calls["b"] == track.calls["ours"]


def test_a_ratio_near_its_target_gets_more_rounds(track, run):
    ours, peers = track.runner("ours", 0.1), {"peer": track.runner("peer", 0.18, 0.2, 0.22)}
    far, near, on = (run("row", ours, peers, reach=reach) for reach in (1, 1.87, 2))
    assert far["rounds"] < near["rounds"] < on["rounds"]
    assert [row["close"] for row in (far, near, on)] == [False, False, True]
    assert results.verdict(on).endswith("within the noise")


def test_answers_that_differ_make_no_row(run):
    with pytest.raises(AssertionError):
        run("row", lambda: torch.ones(1), {"peer": lambda: torch.zeros(1)})
    assert not run.recorder.path.exists()


@pytest.mark.parametrize(
    ("flops", "target", "expected"),
    [
        (9e7, {"reach": 2}, "2x, met by the floor"),
        (8e7, {"reach": 2}, "2x, missed"),
        (7e7, {"reach_of_floor": 0.68}, "68% of floor, met"),
        (6e7, {"reach_of_floor": 0.68}, "68% of floor, missed"),
    ],
)
def test_targets_and_the_floor(track, run, flops, target, expected):
    work = track.runner("both", 0.1)
    assert (
        results.verdict(run("row", work, {"peer": work}, flops=(flops, torch.float32), **target)) == expected
    )


def test_peak_memory_leaves_out_the_first_call():
    sizes = iter([2**26, 1])
    runner = race.Runner(lambda: torch.ones(next(sizes), dtype=torch.uint8)[:1].clone(), "cpu")
    Race(None, "cpu", False, None)._warm_up([runner], [], None)
    runner.measure_peak()
    assert runner.peak_bytes < 2**25


def test_busy_threads_are_waited_for_but_not_for_ever(monkeypatch):
    counts = iter([3, 2, 2, 1, 0])
    monkeypatch.setattr(machine, "_running_threads", lambda: next(counts))
    monkeypatch.setattr(machine, "LONGEST_WAIT", 60)
    machine.wait_until_idle()
    assert list(counts) == [0]

    monkeypatch.setattr(machine, "_running_threads", lambda: 2)
    monkeypatch.setattr(machine, "LONGEST_WAIT", 0.01)
    machine.wait_until_idle()


def test_report_shows_headlines_won_or_lost_beside_old_rows(track, run, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "plot", lambda *arguments, **options: None)
    for folder in ("docs", "benchmarks/results"):
        (tmp_path / folder).mkdir(parents=True)
    for page in ("README.md", "docs/performance.md", "docs/precision.md"):
        (tmp_path / page).write_text("<!-- benchmarks.report -->\n<!-- end of benchmarks.report -->\n")
    run.recorder.path = Path(shutil.copy(VERSION_1, tmp_path / "benchmarks/results"))
    entries = [Entry("won", track.runner("a", 0.1)), Entry("lost", track.runner("b", 0.4), headline="Family")]
    run.together(entries, {"peer": track.runner("peer", 0.2)})
    run.recorder("growth", 60, "MB", peers={"peer": 70}, at_most=50)
    run.recorder("all-MiniLM-L6-v2, int8: least cosine of 256 mean-pooled texts", 0.999876)
    shutil.copy(VERSION_1, tmp_path / "benchmarks/results/old.json")
    report.main(tmp_path)

    readme, page = ((tmp_path / name).read_text() for name in ("README.md", "docs/performance.md"))
    assert "| Family | 400 ms | peer: 200 ms | **0.5x** |" in readme
    assert "**2x**" not in readme
    assert "least cosine |  | 0.999876 |" in (tmp_path / "docs/precision.md").read_text()
    assert "| growth | **60 MB** | peer: 70 MB | at most 50 MB, missed |" in page
    assert all(page.count(f"| {name} |") == 2 for name in json.loads(VERSION_1.read_text())["rows"])
    assert "| SDPA: 22.5 ms | **1.55x** |  | 2x, missed | 60% | 3.4 / 4.8 |" in page
