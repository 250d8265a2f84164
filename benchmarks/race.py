"""One row of the results: vitfast and its peers on the same inputs, checked, warmed up and interleaved."""

import datetime
import json
import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine
from vitfast._bench.measure import Work, assert_agree, finished, seconds

SECONDS_PER_ROW, FEWEST_ROUNDS, MOST_ROUNDS = 4, 5, 200
SHORTEST_SAMPLE = 2e-3  # quicker work is repeated inside a sample, so that a GPU's queue stays full


@dataclass
class Race:
    benchmark: Any
    device: str
    tiny: bool
    results: Path | None
    group: str

    def __call__(
        self,
        name: str,
        ours: Work,
        peers: dict[str, Work],
        *,
        reach: float | None = None,
        flops: tuple[float, torch.dtype] | None = None,
        traffic: float | None = None,
        check: Work | None = None,
        threads: int | None = None,
    ) -> dict[str, Any]:
        """Time `ours` beside `peers`, and record the row.

        Args:
            reach: the ratio to the fastest peer that the project aims for.
            flops, traffic: the arithmetic, and the bytes read and written, that the work cannot avoid.
            check: shows that the answers agree, where the returned values cannot (under dropout, say).
            threads: for a row that does not use all of torch's. It has no floor.
        """
        if threads is not None:
            name, flops, traffic = f"{name}, {threads} thread{'s' * (threads > 1)}", None, None
        usual = torch.get_num_threads()
        torch.set_num_threads(threads or usual)
        try:
            times, memory = self._run({"vitfast": ours, **peers}, check)
        finally:
            torch.set_num_threads(usual)
        row = {
            "group": self.group,
            "ms": {runner: float(f"{1000 * value:.4g}") for runner, value in times.items()},
            "peak_mb": {runner: round(value / 2**20, 1) for runner, value in memory.items()},
            "ratio": round(min(times[peer] for peer in peers) / times["vitfast"], 2),
            "reach": reach,
            "floor_ms": None if self.tiny else self._floor_ms(flops, traffic),
            "date": datetime.date.today().isoformat(),
        }
        self.benchmark.extra_info.update(row, name=name)
        self._record(name, row)
        return row

    def _run(self, runners: dict[str, Work], check: Work | None) -> tuple[dict[str, float], dict[str, int]]:
        memory, answers = {}, []
        for runner, work in runners.items():
            answer, memory[runner] = self._warm_up(work)
            answers.append(answer if check is None else None)
        if check is not None:
            check()
        for answer in answers[1:]:
            assert_agree(answers[0], answer)
        del answers, answer
        return self._interleave(runners), memory

    def _warm_up(self, work: Work) -> tuple[Any, int]:
        if self.device == "cuda":
            finished(work, self.device)  # compilation is not part of the peak
        return machine.with_peak_memory(work, self.device)

    def _interleave(self, runners: dict[str, Work]) -> dict[str, float]:
        once = {runner: seconds(work, self.device) for runner, work in runners.items()}
        repeats = {runner: 1 if self.tiny else 1 + int(SHORTEST_SAMPLE / once[runner]) for runner in runners}
        affordable = int(SECONDS_PER_ROW / sum(once[runner] * repeats[runner] for runner in runners))
        samples: dict[str, list[float]] = {runner: [] for runner in runners}

        def sample(runner: str) -> None:
            def repeated() -> None:
                for _ in range(repeats[runner]):
                    runners[runner]()

            samples[runner].append(seconds(repeated, self.device) / repeats[runner])

        def sample_peers() -> None:
            for runner in list(runners)[1:]:
                sample(runner)

        rounds = 1 if self.tiny else min(max(affordable, FEWEST_ROUNDS), MOST_ROUNDS)
        self.benchmark.pedantic(lambda: sample("vitfast"), setup=sample_peers, rounds=rounds)
        return {runner: statistics.median(values) for runner, values in samples.items()}

    def _floor_ms(self, flops: tuple[float, torch.dtype] | None, traffic: float | None) -> float | None:
        floors = [flops[0] / machine.gemm_rate(self.device, flops[1])] if flops else []
        floors += [traffic / machine.copy_bandwidth(self.device)] if traffic else []
        return float(f"{1000 * max(floors):.4g}") if floors else None

    def _record(self, name: str, row: dict[str, Any]) -> None:
        if self.results is None:
            return
        rows = json.loads(self.results.read_text())["rows"] if self.results.exists() else {}
        contents = {"version": 1, **machine.describe(self.device), "rows": rows | {name: row}}
        unfinished = self.results.with_suffix(".tmp")
        unfinished.write_text(json.dumps(contents, indent=1) + "\n")
        os.replace(unfinished, self.results)
