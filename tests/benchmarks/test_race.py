import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import conftest, machine, race, report, results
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
    monkeypatch.setattr(machine, "share_of_torch_product", lambda device, dtype: 0.4)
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


def test_a_row_of_the_readme_has_seven_rounds_however_slow(track, run):
    ours, peers = track.runner("ours", 5), {"peer": track.runner("peer", 15)}
    assert [run("row", ours, peers, headline=label)["rounds"] for label in (None, "Job")] == [2, 7]


def test_entries_have_their_own_peers_and_one_work_has_one_figure(track, run):
    ours, peers = track.runner("ours", 0.1, 0.12), {"a": track.runner("a", 0.2), "b": track.runner("b", 0.9)}
    first, second = run.together([Entry("1", ours, peers=["a"]), Entry("2", ours, peers=["b"])], peers)
    assert (results.fastest_peer(first), results.fastest_peer(second)) == ("a", "b")
    assert first["ms"]["vitfast"] == second["ms"]["vitfast"]
    assert track.calls["ours"] == track.calls["a"] == track.calls["b"]


def test_a_short_run_takes_the_readme_then_the_targets_and_the_cheapest_first():
    def item(suite, reach, in_readme=False):
        return SimpleNamespace(
            path=Path(f"test_{suite}.py"),
            callspec=SimpleNamespace(params={"reach": reach}),
            get_closest_marker=lambda name: in_readme,
        )

    items = [
        item("serving", 1, True),
        item("vinvl", 1, True),
        item("nms", 1),
        item("new", 1),
        item("nms", None),
    ]
    assert sorted(items[2:] + items[1::-1], key=conftest.urgency) == items


def test_answers_that_differ_make_no_row(run):
    with pytest.raises(AssertionError):
        run("row", lambda: torch.ones(1), {"peer": lambda: torch.zeros(1)})
    assert not run.recorder.path.exists()


@pytest.mark.parametrize(
    ("flops", "target", "expected"),
    [
        (9e7, {"reach": 2}, "2x, missed"),
        (9e7, {"reach": 2, "reach_of_floor": 0.88}, "2x, missed; 88% of floor, met"),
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
    Race(None, "cpu", False, None)._warm_up([race.Match(None, runner, {})], None)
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


@pytest.fixture
def pages(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "plot", lambda *arguments, **options: None)
    for folder in ("docs", "benchmarks/results"):
        (tmp_path / folder).mkdir(parents=True)
    markers = "<!-- {0} -->\nold\n<!-- end of {0} -->\n".format
    pages = [tmp_path / name for name in ("README.md", "docs/performance.md", "docs/precision.md")]
    for page in pages:
        page.write_text(
            markers("benchmarks.report overview") * (page == pages[1]) + markers("benchmarks.report")
        )
    return pages


def test_report_shows_the_range_and_what_a_weak_product_inflates(track, run, tmp_path, pages, monkeypatch):
    for name, theirs in (("one", 0.3), ("two", 0.12)):
        monkeypatch.setattr(machine, "describe", lambda _, name=name: {"hardware": name, "software": ""})
        run.recorder.path = tmp_path / f"benchmarks/results/{name}.json"
        run("training", track.runner("a", 0.1), {"transformers": track.runner("b", theirs)}, headline="Learn")
    precisions = {"float32": 0.1, "int8": 0.04}
    entries = [
        Entry(f"BERT-base, 1 x 128, {name}", track.runner(name, each)) for name, each in precisions.items()
    ]
    entries[0].headline = "Serve"
    run.together(entries, {"OpenVINO": track.runner("peer", 0.11)})
    report.main(tmp_path)

    readme, page, choice = (page.read_text() for page in pages)
    assert (
        "| Serve | 1.1x | not measured | **1.1x** OpenVINO; 100 ms |\n"
        "| Learn | 1.2x to 3x | **3x** † transformers; 100 ms | **1.2x** † transformers; 100 ms |"
    ) in readme
    assert (readme.count("rate (40%)"), page.count("rate (40%)"), page.count("| Learn |")) == (1, 3, 1)
    assert "| Speed of BERT-base, 128 tokens |  | 2.5x |" in choice


def test_report_with_no_results_leaves_no_old_figure(tmp_path, pages):
    report.main(tmp_path)
    assert not any("old" in page.read_text() for page in pages)


def test_report_shows_headlines_won_or_lost_beside_old_rows(track, run, tmp_path, pages):
    run.recorder.path = Path(shutil.copy(VERSION_1, tmp_path / "benchmarks/results"))
    entries = [Entry("won", track.runner("a", 0.1)), Entry("lost", track.runner("b", 0.4), headline="Family")]
    run.together(entries, {"peer": track.runner("peer", 0.2)})
    run.recorder("growth", 60, "MB", peers={"peer": 70}, at_most=50)
    run.recorder("all-MiniLM-L6-v2, int8: least cosine of 256 mean-pooled texts", 0.999876)
    shutil.copy(VERSION_1, tmp_path / "benchmarks/results/old.json")
    report.main(tmp_path)

    readme, page = ((tmp_path / name).read_text() for name in ("README.md", "docs/performance.md"))
    assert "| Family | **0.5x** peer; 400 ms |" in readme
    assert "**2x**" not in readme
    assert "least cosine |  | 0.999876 |" in (tmp_path / "docs/precision.md").read_text()
    assert "| growth | **60 MB** | peer: 70 MB | at most 50 MB, missed |" in page
    assert all(page.count(f"| {name} |") == 2 for name in json.loads(VERSION_1.read_text())["rows"])
    assert "| SDPA: 22.5 ms | **1.55x** |  | 2x, missed | 60% | 3.4 / 4.8 |" in page
