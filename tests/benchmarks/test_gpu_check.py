import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import report
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import against_torch, outcomes
from benchmarks.gpu_check.candidates import SWEEPS
from benchmarks.gpu_check.stages import ROOT, SWEPT_OPS, Stage, all_stages, select
from benchmarks.gpu_check.sweep import TABLE, fastest
from vitfast import cli
from vitfast.ops._triton import table

SUITES = sorted(ROOT.glob("benchmarks/test_*.py"))


def run(tmp_path, *stages, limit=600):
    path = tmp_path / "results.json"
    status = gpu_check.run(list(stages), gpu_check.open_results(path, rehearsal=True), path, limit)
    return status, json.loads(path.read_text())["stages"]


@pytest.mark.toolchain
def test_rehearsal(tmp_path):
    path = tmp_path / "results.json"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"RESULTS={path}", "STAGES=--rehearse"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each stage would compile torch's sources again
    made = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    results = json.loads(path.read_text())
    stages = results["stages"]
    problems = [
        stage.get("failed") or stage["output"] for stage in stages.values() if stage["status"] != "passed"
    ]
    assert made.returncode == 0, made.stdout + made.stderr + json.dumps(problems, indent=1)

    assert results["rehearsal"]
    assert list(stages) == ["build", "info", "tests", "bench", "sweep"]
    assert sum(stages["tests"]["skipped"].values()) > 0
    assert stages["bench"]["passed"] >= len(results["rows"]) > len(SUITES)
    assert report.section(results)
    assert any("LONGEST_WIN" in line for line in stages["sweep"]["summary"])
    swept = {kernel for times in stages["sweep"]["microseconds"].values() for kernel in times[TABLE]}
    assert swept == {kernel for kernel, _ in table.COMMON}


def test_a_suite_is_a_stage_if_it_has_a_row_for_a_gpu():
    """They are collected as on a GPU machine, which may lack the packages that only CPU rows need."""
    absent = "sys.modules.update(dict.fromkeys(['skimage', 'onnxruntime', 'openvino', 'lsnms']))"
    program = f"import sys, pytest; {absent}; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", program, "benchmarks", "--device=cuda", "--collect-only", "-q"]
    rows = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    stages = select(all_stages(rehearsal=False), ["bench"])
    assert {stage.arguments[-1] for stage in stages} == {row.split("::")[0] for row in rows if "::" in row}
    assert stages[0].name == "bench:attention"


def test_each_sweep_is_a_stage_that_runs_alone():
    stages = all_stages(rehearsal=False)
    assert [stage.name for stage in select(stages, ["sweep:attention", "build"])] == [
        "build",
        "sweep:attention",
    ]
    assert tuple(SWEEPS) == SWEPT_OPS
    with pytest.raises(ValueError, match="no stage test; the stages are build"):
        select(stages, ["test"])


def test_selftest_stage_names_a_command():
    (stage,) = select(all_stages(rehearsal=False), ["selftest"])
    with pytest.raises(SystemExit, match="0"):
        cli.main([*stage.arguments[2:], "--help"])


def test_goes_on_past_a_crash_and_a_missing_package(tmp_path, capsys):
    status, stages = run(
        tmp_path,
        Stage("crashes", ["-c", "import os; print('last words'); os._exit(3)"]),
        Stage("lacks", ["-c", ""], needs=["absent_package"]),
        Stage("works", ["-c", ""]),
    )
    assert status == 1
    statuses = [stage["status"] for stage in stages.values()]
    assert statuses == ["failed with status 3", "not run without absent_package", "passed"]
    assert stages["crashes"]["output"] == ["last words"]
    assert "pip install absent_package" in capsys.readouterr().out.splitlines()[0]


def test_stage_is_stopped_at_its_limit(tmp_path):
    _, stages = run(tmp_path, Stage("hangs", ["-c", "import time; time.sleep(600)"]), limit=0.1)
    assert stages["hangs"]["status"] == "stopped at its time limit"


def test_stages_share_the_budget(tmp_path, monkeypatch):
    limits = []

    def progress(stage, limit, rehearsal, earlier):
        limits.append(limit)
        yield {"status": "passed", "seconds": 0}, {}

    monkeypatch.setattr(gpu_check, "progress", progress)
    monkeypatch.setattr(
        gpu_check.time, "monotonic", lambda: sum(limits[:1])
    )  # the first uses all of its share
    path, stages = tmp_path / "results.json", [Stage("a", [], share=2), Stage("b", []), Stage("c", [])]
    gpu_check.run(stages, gpu_check.open_results(path, rehearsal=True), path, budget=100)
    assert limits == [50, 25, 50]


def test_second_run_goes_on_where_the_first_stopped(tmp_path):
    tests = tmp_path / "test_two.py"
    tests.write_text("def test_first(): assert 0\ndef test_second(): pass")
    arguments = ["-m", "pytest", "-p", "benchmarks.gpu_check.outcomes", "--findings={findings}"]
    stage = Stage("tests", [*arguments, f"--rootdir={tmp_path}", str(tests)])

    *_, (first, _) = gpu_check.progress(stage, 600, True, {})
    assert first["summary"][0] == "1 passed, 1 failed, 0 skipped"
    stopped = {"failed": first["failed"], "finished": outcomes._short(*first["failed"])}  # before the second
    *_, (second, _) = gpu_check.progress(stage, 600, True, stopped)
    assert "1 passed in" in second["output"][-1]
    assert (second["status"], second["summary"]) == ("failed in an earlier run", first["summary"])


def test_findings_are_saved_while_a_stage_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "SECONDS_BETWEEN_SAVES", 0.05)
    script = """
import pathlib, sys, time
from benchmarks.gpu_check import write_json
findings, results = map(pathlib.Path, sys.argv[1:])
write_json(findings, dict(summary=["so far"]))
while "so far" not in results.read_text():
    time.sleep(0.01)
"""
    assert run(tmp_path, Stage("waits", ["-c", script, "{findings}", str(tmp_path / "results.json")]))[0] == 0


def test_stages_add_up_on_one_machine_only(tmp_path):
    run(tmp_path, Stage("first", ["-c", ""]))
    assert list(run(tmp_path, Stage("second", ["-c", ""]))[1]) == ["first", "second"]
    path = tmp_path / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hardware": "another"}))
    with pytest.raises(ValueError, match="another machine"):
        gpu_check.open_results(path, rehearsal=True)


def test_refuses_at_once_without_a_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu_check.main(["--results", str(tmp_path / "results.json")])
    assert "sees no GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_sweep_names_the_fastest_as_a_line_of_the_table():
    times = {
        TABLE: {"norm_forward": {"a": 4, "b": 9}},
        "NormTiles(1024, 1, 1, 2)": {"norm_forward": {"a": 1, "b": 9}},
        "NormTiles(2048, 2, 1, 2)": {"norm_forward": {"a": 4, "b": 4}},
    }
    line = fastest("norm_forward", "any", times)
    assert line.startswith('("norm_forward", "any"): NormTiles(1024, 1, 1, 2),  # 2.00x')


def test_a_win_counts_up_to_the_first_race_that_is_lost():
    won, lost = {"inference": [1, 2], "training": [3, 4]}, {"inference": [1, 2], "training": [5, 4]}
    line = against_torch.line(90, True, {"128": lost, "256": won, "32": won, "64": won})
    assert line.startswith('(90, "half", True): 64,')
    assert against_torch.line(90, False, {"32": lost, "64": won}).startswith("#")
