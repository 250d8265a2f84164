"""One row of the results: vitfast and its peers on the same inputs, checked, warmed up and interleaved."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytest
import torch

from benchmarks import machine
from benchmarks.results import RUNTIMES, Recorder, Row, fastest_peer, rounded
from vitfast._bench.measure import Work, assert_agree, finished, seconds

SECONDS_PER_ROW, MOST_ROUNDS = 1.5, 200
FEWEST_ROUNDS, SECONDS_FOR_FEWEST = 5, 8  # slower work has fewer rounds, down to two
FEWEST_FOR_README, SECONDS_FOR_README = 7, 15
PATIENCE = 8  # more seconds, for a row that is within the noise of its target
SHORTEST_SAMPLE = 3e-3  # quicker work is repeated inside a sample, so that a GPU's queue stays full
QUICK = 0.05  # seconds a call, below which an untimed call first wakes the thread pool
SLOW = 0.3  # seconds a call, above which the call that measures memory is also a round
OUT_OF_THE_RUNNING = 1.3  # a peer that always took this much longer than another is timed no further
MODELS_ON_TORCH = "transformers", "timm", "sentence-transformers"


@dataclass
class Entry:
    """vitfast's side of a row.

    Args:
        reach: the ratio to the fastest peer that the project aims for.
        reach_of_floor: the share of the floor's speed that it aims for, as well or instead.
        headline: a short label, which puts the row in the README.
        flops, traffic: the arithmetic, and the bytes read and written, that the work cannot avoid.
        peers: the names of those among the race's peers that do this entry's job. By default all do.
    """

    name: str
    work: Work
    reach: float | None = None
    reach_of_floor: float | None = None
    headline: str | None = None
    flops: tuple[float, torch.dtype] | None = None
    traffic: float | None = None
    peers: Sequence[str] = ()


@dataclass(eq=False)
class Runner:
    work: Work
    device: str
    once: float = 0
    peak_bytes: int = 0
    samples: list[float] = field(default_factory=list)

    def measure_peak(self) -> None:
        """In the second call, so that compiling and caching are left out."""
        machine.wait_until_idle()
        self.once, self.peak_bytes = machine.with_peak_memory(
            lambda: seconds(self.work, self.device), self.device
        )

    def get_ready(self) -> None:
        machine.wait_until_idle()
        if self.once < QUICK:
            finished(self.work, self.device)

    def sample(self) -> None:
        repeats = math.ceil(SHORTEST_SAMPLE / (self.samples[-1] if self.samples else self.once))

        def repeated() -> None:
            for _ in range(repeats):
                self.work()

        self.samples.append(seconds(repeated, self.device) / repeats)

    def median(self) -> float:
        return statistics.median(self.samples)


class Ratios:
    """The fastest peer's time over ours, round by round, so that a slow spell of the machine cancels."""

    def __init__(self, ours: Runner, peers: Sequence[Runner]) -> None:
        theirs = min(peers, key=Runner.median).samples
        values = [peer / own for peer, own in zip(theirs, ours.samples, strict=False)]
        self.rounds = len(values)
        quartiles = statistics.quantiles(values, method="inclusive") if self.rounds > 1 else values * 3
        self.low, self.median, self.high = quartiles

    def too_close_to(self, target: float | None) -> bool:
        """Whether the target lies in the median's 95% interval, which is the notch of a box plot."""
        notch = 1.58 * (self.high - self.low) / math.sqrt(self.rounds)
        return target is not None and abs(self.median - target) < notch


class Match(NamedTuple):
    """One row of a race, with the runners of both its sides."""

    entry: Entry
    ours: Runner
    peers: dict[str, Runner]

    def ratios(self) -> Ratios:
        return Ratios(self.ours, list(self.peers.values()))


@dataclass
class Race:
    """A test runs one race. `benchmark` is pytest-benchmark's fixture, and gets the first entry's times."""

    benchmark: Any
    device: str
    tiny: bool
    recorder: Recorder
    compile_only: bool = False

    def __call__(
        self,
        name: str,
        ours: Work,
        peers: dict[str, Work],
        *,
        check: Work | None = None,
        threads: int | None = None,
        patience: float = PATIENCE,
        **details: Any,
    ) -> Row:
        """Time `ours` beside `peers`, and record the row. `details` are the other fields of an `Entry`."""
        entry = Entry(name, ours, **details)
        return self.together([entry], peers, check=check, threads=threads, patience=patience)[0]

    def together(
        self,
        entries: Sequence[Entry],
        peers: dict[str, Work],
        *,
        check: Work | None = None,
        threads: int | None = None,
        patience: float = PATIENCE,
    ) -> list[Row]:
        """Record a row for each entry. Each work is timed once, so that it has one figure in all of them.

        Args:
            check: shows that the answers agree, where the returned values cannot (under dropout, say).
            threads: for a row that does not use all of torch's. It has no floor.
            patience: the most seconds to spend on telling a ratio from its target.
        """
        ours = {entry.work: Runner(entry.work, self.device) for entry in entries}
        theirs = {name: Runner(work, self.device) for name, work in peers.items()}
        matches = [
            Match(entry, ours[entry.work], {name: theirs[name] for name in entry.peers or theirs})
            for entry in entries
        ]
        usual = torch.get_num_threads()
        torch.set_num_threads(threads or usual)
        try:
            self._warm_up(matches, check)
            if self.compile_only:
                pytest.skip("compiled")
            self._interleave(matches, patience)
        finally:
            torch.set_num_threads(usual)
        return [self._record(match, threads) for match in matches]

    def _warm_up(self, matches: list[Match], check: Work | None) -> None:
        if check is not None:
            for runner in _runners(matches):
                finished(runner.work, self.device)
            check()
            return
        answers = {ours: ours.work() for ours in dict.fromkeys(match.ours for match in matches)}
        for peer in _runners(matches)[len(answers) :]:
            expected = peer.work()
            for match in matches:
                if peer in match.peers.values():
                    assert_agree(answers[match.ours], expected)

    def _interleave(self, matches: list[Match], patience: float) -> None:
        runners = _runners(matches)
        for runner in runners:
            runner.measure_peak()
        if counted := self.tiny or min(runner.once for runner in runners) > SLOW:
            for runner in runners:  # that was the first round
                runner.samples.append(runner.once)
        first = runners[0]

        def all_but_first() -> None:
            for runner in _runners([match._replace(peers=_contenders(match.peers)) for match in matches])[1:]:
                runner.get_ready()
                runner.sample()
            first.get_ready()

        if self.tiny:
            self.benchmark.pedantic(first.work)
            return
        rounds = _planned_rounds(runners, any(match.entry.headline for match in matches)) - counted
        self.benchmark.pedantic(first.sample, setup=all_but_first, rounds=rounds)
        deadline = time.monotonic() + patience - sum(runner.once for runner in runners)
        while time.monotonic() < deadline and any(
            match.ratios().too_close_to(match.entry.reach) for match in matches
        ):
            all_but_first()
            first.sample()

    def _record(self, match: Match, threads: int | None) -> Row:
        entry, ratios = match.entry, match.ratios()
        runners = {"vitfast": match.ours, **match.peers}
        row = {
            "ms": {name: rounded(1000 * runner.median()) for name, runner in runners.items()},
            "peak_mb": {name: round(runner.peak_bytes / 2**20, 1) for name, runner in runners.items()},
            "ratio": rounded(ratios.median),
            "spread": [rounded(ratios.low), rounded(ratios.high)],
            "rounds": ratios.rounds,
            "reach": entry.reach,
            "close": ratios.too_close_to(entry.reach),
            "floor_ms": None if self.tiny or threads else self._floor_ms(entry),
            "reach_of_floor": entry.reach_of_floor,
            "headline": entry.headline,
        }
        row["torch_product"] = None if self.tiny or threads else self._torch_product(entry, fastest_peer(row))
        self.recorder.row(entry.name + (f", {threads} thread{'s' * (threads > 1)}" if threads else ""), row)
        return row

    def _torch_product(self, entry: Entry, peer: str) -> float | None:
        """The share of the multiply-add rate that torch's product reaches, if the peer runs on it."""
        if peer.startswith((*RUNTIMES, "vitfast")) or not (entry.flops or peer.startswith(MODELS_ON_TORCH)):
            return None
        return machine.share_of_torch_product(self.device, entry.flops[1] if entry.flops else torch.float32)

    def _floor_ms(self, entry: Entry) -> float | None:
        floors = [entry.traffic / machine.copy_bandwidth(self.device)] if entry.traffic else []
        if entry.flops and (rate := machine.multiply_add_rate(self.device, entry.flops[1])):
            floors.append(entry.flops[0] / rate)
        return rounded(1000 * max(floors)) if floors else None


def _planned_rounds(runners: list[Runner], for_readme: bool) -> int:
    each = sum(max(runner.once, SHORTEST_SAMPLE) * (2 if runner.once < QUICK else 1) for runner in runners)
    if for_readme:
        return min(max(int(SECONDS_FOR_README / each), FEWEST_FOR_README), MOST_ROUNDS)
    fewest = min(max(int(SECONDS_FOR_FEWEST / each), 2), FEWEST_ROUNDS)
    return min(max(int(SECONDS_PER_ROW / each), fewest), MOST_ROUNDS)


def _runners(matches: list[Match]) -> list[Runner]:
    """Each once, and ours first."""
    peers = [peer for match in matches for peer in match.peers.values()]
    return list(dict.fromkeys([*(match.ours for match in matches), *peers]))


def _contenders(peers: dict[str, Runner]) -> dict[str, Runner]:
    if any(len(peer.samples) < 2 for peer in peers.values()):
        return peers
    best = min(peer.median() for peer in peers.values())
    return {name: peer for name, peer in peers.items() if min(peer.samples) < OUT_OF_THE_RUNNING * best}
