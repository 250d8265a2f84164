"""Rewrites the tables of docs/performance.md from the files in benchmarks/results."""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
MARKER = "<!-- The rest of this page is written by `python -m benchmarks.report`. -->"
HEADER = (
    "| Work | vitfast | Fastest peer | Ratio | Target | Floor | Peak memory, vitfast / peer |\n"
    + "|---" * 7
    + "|"
)


def duration(ms: float) -> str:
    return f"{ms / 1000:.3g} s" if ms >= 999.5 else f"{ms:.3g} ms"


def table_row(name: str, row: dict[str, Any]) -> str:
    times, memory = row["ms"], row["peak_mb"]
    peer = min((runner for runner in times if runner != "vitfast"), key=times.get)
    cells = [
        name,
        duration(times["vitfast"]),
        f"{peer}: {duration(times[peer])}",
        f"**{row['ratio']:g}x**",
        f"{row['reach']:g}x{'' if row['ratio'] >= row['reach'] else ', missed'}" if row["reach"] else "",
        duration(row["floor_ms"]) if row["floor_ms"] else "",
        f"{memory['vitfast']:g} / {memory[peer]:g} MB",
    ]
    return f"| {' | '.join(cells)} |"


def section(results: dict[str, Any]) -> list[str]:
    parts = [f"## {results['hardware']}", f"{results['software']}."]
    for group in sorted({row["group"] for row in results["rows"].values()}):
        rows = [table_row(name, row) for name, row in results["rows"].items() if row["group"] == group]
        parts += [f"### {group}", "\n".join([HEADER, *rows])]
    return parts


def render(page: str) -> str:
    files = sorted((ROOT / "benchmarks" / "results").glob("*.json"))
    parts = [part for file in files for part in section(json.loads(file.read_text()))]
    return "\n\n".join([page[: page.index(MARKER)] + MARKER, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text()))
