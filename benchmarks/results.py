"""The results file of one machine: timed `rows`, and `figures` such as memory or accuracy, each by name."""

import datetime
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import machine

VERSION = 2
RUNTIMES = "ONNX Runtime", "OpenVINO"  # how the names begin of the peers that have products of their own

Row = Results = dict[str, Any]

_OPTIONAL = ("spread", "rounds", "close", "reach_of_floor", "headline", "torch_product")


def read(path: Path) -> Results:
    results = json.loads(path.read_text())
    if results["version"] > VERSION:
        raise ValueError(f"{path} has version {results['version']}, and this checkout reads up to {VERSION}")
    return {"figures": {}} | results | {"rows": {name: filled(row) for name, row in results["rows"].items()}}


def filled(row: Row) -> Row:
    return row | {key: row.get(key) for key in _OPTIONAL}


def fastest_peer(row: Row) -> str:
    return min((runner for runner in row["ms"] if runner != "vitfast"), key=row["ms"].get)


def share_of_floor(row: Row) -> float | None:
    return row["floor_ms"] and row["floor_ms"] / row["ms"]["vitfast"]


def verdict(row: Row) -> str:
    """A timed row's targets, and whether each was met."""
    parts = []
    if reach := row["reach"]:
        outcome = "met" if row["ratio"] >= reach else "missed"
        parts.append(f"{reach:g}x, {outcome}{' within the noise' if row['close'] else ''}")
    if reach := row["reach_of_floor"]:
        parts.append(f"{reach:.0%} of floor, {'met' if (share_of_floor(row) or 0) >= reach else 'missed'}")
    return "; ".join(parts)


def figure_verdict(figure: Row) -> str:
    value, unit, most, least = (figure[key] for key in ("value", "unit", "at_most", "at_least"))
    if most is not None:
        return f"at most {quantity(most, unit)}, {'met' if value <= most else 'missed'}"
    if least is not None:
        return f"at least {quantity(least, unit)}, {'met' if value >= least else 'missed'}"
    return ""


def quantity(value: float, unit: str) -> str:
    return f"{value:g}{unit}" if unit in ("", "%", "x") else f"{value:g} {unit}"


def rounded(value: float, digits: int = 4) -> float:
    return float(f"{value:.{digits}g}")


@dataclass
class Recorder:
    """Saves one suite's results as each one ends, and adds a line about it to `summary`."""

    path: Path | None
    device: str
    group: str
    summary: list[str]

    def __call__(
        self,
        name: str,
        value: float,
        unit: str = "",
        *,
        peers: dict[str, float] | None = None,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """Record a figure that is not a race.

        Args:
            name: what was measured. It is unique among all suites.
            value, unit: vitfast's figure, such as 12.5 and "MB".
            peers: the same figure for each peer, by name.
            at_most, at_least: the target, if there is one.
        """
        digits = 4 if unit else 6  # a cosine says everything in its last ones
        figure = {
            "value": rounded(value, digits),
            "unit": unit,
            "peers": {peer: rounded(theirs, digits) for peer, theirs in (peers or {}).items()},
            "at_most": at_most,
            "at_least": at_least,
        }
        self._save("figures", name, figure)
        self.summary.append(f"{quantity(figure['value'], unit):>8}  {name}. {figure_verdict(figure)}")

    def row(self, name: str, row: Row) -> None:
        self._save("rows", name, row)
        times = ", ".join(f"{runner} {ms} ms" for runner, ms in row["ms"].items())
        floor = f"; {share:.0%} of floor" if (share := share_of_floor(row)) else ""
        self.summary.append(f"{row['ratio']:7.2f}x  {name}: {times}{floor}. {verdict(row)}")

    def _save(self, kind: str, name: str, record: Row) -> None:
        if self.path is None:
            return
        stored = read(self.path) if self.path.exists() else {"rows": {}, "figures": {}}
        stored[kind][name] = {"group": self.group, **record, "date": datetime.date.today().isoformat()}
        header = {"version": VERSION, **machine.describe(self.device)}
        unfinished = self.path.with_suffix(".tmp")
        unfinished.write_text(json.dumps(header | stored | header, indent=1) + "\n")
        os.replace(unfinished, self.path)
