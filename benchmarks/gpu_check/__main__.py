"""Build vitfast, test it on the GPU, measure the GPU rows and sweep the launch shapes, into one file."""

import argparse
import contextlib
import datetime
import functools
import hashlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine
from benchmarks.gpu_check import read_json, write_json
from benchmarks.gpu_check.stages import ROOT, Stage, all_stages, search_path, select
from vitfast.ops._backends import extension

SECONDS_BETWEEN_SAVES = 2
OUTPUT_KEPT = 20_000  # characters, from the end
STOPPED = "stopped at its time limit"
OWN_KEYS = ("status", "seconds", "date", "source", "output")  # a record's other keys are the stage's findings

Record = dict[str, Any]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help="default: all of them")
    parser.add_argument("--results", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, help="after which a stage is stopped, instead of a budget")
    parser.add_argument("--budget", type=float, default=9, help="minutes that the stages share")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU at tiny sizes; measures nothing")
    parser.add_argument("--list", action="store_true", help="name the stages, and run none")
    options = parser.parse_args(arguments)
    try:
        stages = select(all_stages(options.rehearse), options.stages)
        if options.list:
            print(*(stage.name for stage in stages), sep="\n")
            return 0
        results = open_results(options.results, options.rehearse)
    except (OSError, ValueError) as error:
        parser.exit(2, f"gpu-check: {error}\n")
    if not options.stages:  # a stage that is named runs again
        stages = [stage for stage in stages if stage.name == "build" or not _has_passed(stage, results)]
    if options.minutes or options.rehearse:
        return run(stages, results, options.results, 60 * (options.minutes or options.budget))
    return run(stages, results, options.results, budget=60 * options.budget)


def open_results(path: Path, rehearsal: bool) -> Record:
    """The file adds up the stages that ran on one machine. It is also a file for benchmarks/results."""
    if not (rehearsal or torch.cuda.is_available()):
        raise ValueError(f"torch {torch.__version__} sees no GPU; --rehearse tries the script without one")
    if rehearsal and extension() is None:
        raise ValueError("a rehearsal builds nothing: run `python setup.py build_ext --inplace` first")
    setting = machine.describe("cpu" if rehearsal else "cuda") | {"rehearsal": rehearsal}
    setting["software"] += "".join(
        f", triton {found.version}" for found in metadata.distributions(name="triton")
    )
    results = read_json(path) or {"version": 1, **setting, "stages": {}, "rows": {}}
    if any(results.get(key) != value for key, value in setting.items()):
        raise ValueError(f"{path} is from another machine or kind of run; move it, or name another file")
    write_json(path, results)
    return results


def run(
    stages: list[Stage], results: Record, path: Path, limit: float = math.inf, budget: float = math.inf
) -> int:
    """`limit` is in seconds for each stage, and `budget` for all."""
    deadline = time.monotonic() + budget
    if missing := sorted({package for stage in stages for package in stage.missing()}):
        print(f"Some stages cannot run until you `pip install {' '.join(missing)}`", flush=True)
    for place, stage in enumerate(stages):
        print(f"{stage.name:<24}", end="", flush=True)
        share = (deadline - time.monotonic()) * stage.share / sum(later.share for later in stages[place:])
        earlier = _record_of(stage, results)
        earlier = earlier if earlier.get("status") == STOPPED else {}
        for record, rows in progress(stage, min(limit, share), results["rehearsal"], earlier):
            results["stages"][stage.name] = record
            results["rows"].update(rows)
            write_json(path, results)
        print(f"{record['status']}, {record['seconds']} s")
        lines = record.get("summary", []) + [f"{row['ratio']:g}x  {name}" for name, row in rows.items()]
        if record["status"] != "passed" and not lines:
            lines = record["output"][-10:]
        print("".join(f"    {line}\n" for line in lines), end="", flush=True)

    failed = [stage.name for stage in stages if results["stages"][stage.name]["status"] != "passed"]
    print(f"Did not pass: {', '.join(failed)}." if failed else "Every stage passed.", f"Results: {path}")
    if any(results["stages"][name]["status"] == STOPPED for name in failed):
        print("Run it again, and it goes on where it stopped.")
    if results["rehearsal"]:
        print("This was a rehearsal: nothing ran on a GPU, and its times mean nothing.")
    return int(bool(failed))


def progress(stage: Stage, limit: float, rehearsal: bool, earlier: Record) -> Iterator[tuple[Record, Record]]:
    """Run a stage in a process of its own, and give its record and benchmark rows as they grow."""
    if missing := stage.missing():
        yield {"status": f"not run without {', '.join(missing)}", "seconds": 0, "output": []}, {}
        return
    environment = os.environ | {"PATH": search_path(), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {**stage.environment, **({"CUDA_VISIBLE_DEVICES": ""} if rehearsal else {})}
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        log, findings, rows = (Path(folder, name) for name in ("log", "findings.json", "rows.json"))
        arguments = [argument.format(findings=findings, rows=rows) for argument in stage.arguments]
        for path in (findings, findings.with_name("earlier.json")):
            write_json(path, {key: value for key, value in earlier.items() if key not in OWN_KEYS})
        start, status = time.monotonic(), "unfinished"
        with _started([sys.executable, *arguments], environment, log) as process:
            while status == "unfinished":
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(min(SECONDS_BETWEEN_SAVES, limit))
                seconds = time.monotonic() - start
                if process.returncode is not None:
                    status = f"failed with status {process.returncode}" if process.returncode else "passed"
                elif seconds >= limit:
                    status = STOPPED
                record = {"status": status, "seconds": round(seconds), "date": str(datetime.date.today())}
                output = log.read_text(errors="replace")[-OUTPUT_KEPT:].splitlines()
                record |= read_json(findings) | {"source": _source(), "output": output}
                if status == "passed" and record.get("failed"):
                    record["status"] = "failed in an earlier run"
                if status not in (STOPPED, "unfinished"):
                    record.pop("finished", None)
                yield record, read_json(rows).get("rows", {})


@contextlib.contextmanager
def _started(command: list[str], environment: dict[str, str], log: Path) -> Iterator[subprocess.Popen]:
    """On leaving, the process and its workers end, so that none disturbs the next stage's times."""
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **streams)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _record_of(stage: Stage, results: Record) -> Record:
    """What an earlier run found, if it ran this code."""
    record = results["stages"].get(stage.name, {})
    return record if record.get("source") == _source() else {}


def _has_passed(stage: Stage, results: Record) -> bool:
    return _record_of(stage, results).get("status") == "passed"


@functools.cache
def _source() -> str:
    files = sorted([*ROOT.glob("vitfast/**/*.py"), *ROOT.glob("csrc/**/*.*")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stage ends too
    sys.exit(main())
