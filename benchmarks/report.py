"""Rewrites the tables and plots of docs/performance.md, and the README's headline, from the results files."""

import json
import re
from pathlib import Path
from typing import Any

from vitfast._bench.measure import duration

ROOT = Path(__file__).parent.parent
COLUMNS = ["Work", "vitfast", "Fastest peer", "Ratio", "Target", "Share of floor", "Peak MB, vitfast / peer"]

Results = dict[str, Any]


def cells(name: str, row: dict[str, Any]) -> list[str]:
    times, memory = row["ms"], row["peak_mb"]
    peer = min((runner for runner in times if runner != "vitfast"), key=times.get)
    return [
        name,
        duration(times["vitfast"]),
        f"{peer}: {duration(times[peer])}",
        f"**{row['ratio']:.3g}x**" if row["ratio"] < 1000 else f"**{row['ratio']:.0f}x**",
        f"{row['reach']:g}x{'' if row['ratio'] >= row['reach'] else ', missed'}" if row["reach"] else "",
        f"{row['floor_ms'] / times['vitfast']:.0%}" if row["floor_ms"] else "",
        f"{memory['vitfast']:g} / {memory[peer]:g}",
    ]


def table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *(row[: len(columns)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def by_group(results: Results) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, row in results["rows"].items():
        groups.setdefault(row["group"], {})[name] = row
    return dict(sorted(groups.items()))


def section(results: Results, picture: str | None = None) -> list[str]:
    parts = [f"## {results['hardware']}", f"{results['software']}."]
    parts += [f"![Ratios to the fastest peer]({picture})"] if picture else []
    for group, rows in by_group(results).items():
        parts += [f"### {group}", table(COLUMNS, [cells(*row) for row in rows.items()])]
    return parts


def headline(results: Results) -> list[str]:
    """Each group's first float32 row that has a target, or failing that its first with one."""
    chosen = []
    for group, rows in by_group(results).items():
        if names := sorted((name for name in rows if rows[name]["reach"]), key=lambda name: "bf16" in name):
            chosen.append(cells(f"{group}: {names[0]}", rows[names[0]]))
    return [f"{results['hardware']}; {results['software']}:", table(COLUMNS[:4], chosen)]


def plot(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = {
        f"{group}: {name}".replace("`", ""): row
        for group, members in by_group(results).items()
        for name, row in members.items()
        if row["reach"]
    }
    ratios, targets = ([row[key] for row in rows.values()] for key in ("ratio", "reach"))
    figure = Figure(figsize=(5, 1 + 0.26 * len(rows)))
    axes = figure.subplots()
    axes.barh(list(rows), [ratio - 1 for ratio in ratios], left=1, label="measured")
    axes.scatter(targets, list(rows), marker="|", color="black", zorder=2, label="target")
    axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(rows) - 0.4, -0.6))
    axes.tick_params(axis="y", labelsize=8)
    axes.legend()
    with matplotlib.rc_context({"svg.hashsalt": "vitfast", "svg.fonttype": "none"}):
        figure.savefig(path, bbox_inches="tight", metadata={"Date": None})


def rewrite(page: Path, parts: list[str]) -> None:
    """Replace what lies between a page's two markers."""
    before, start, _, end, after = re.split(r"(<!-- (?:end of )?benchmarks\.report -->)", page.read_text())
    page.write_text("\n\n".join([before + start, *parts, end + after]))


def main(root: Path = ROOT) -> None:
    sections, headlines = [], []
    for file in sorted((root / "benchmarks" / "results").glob("*.json")):
        if not (results := json.loads(file.read_text()))["rows"]:
            continue
        plot(results, root / "docs" / (picture := f"{file.stem}.svg"))
        sections += section(results, picture)
        headlines += headline(results)
    rewrite(root / "docs" / "performance.md", sections)
    rewrite(root / "README.md", headlines)


if __name__ == "__main__":
    main()
