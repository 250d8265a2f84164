"""Rewrites the figures in docs/performance.md, docs/precision.md and the README from the results files."""

import re
from pathlib import Path

from benchmarks.results import (
    Results,
    Row,
    fastest_peer,
    figure_verdict,
    filled,
    quantity,
    read,
    share_of_floor,
    verdict,
)
from vitfast._bench.measure import duration

ROOT = Path(__file__).parent.parent
COLUMNS = [
    *("Work", "vitfast", "Fastest peer", "Ratio", "Spread (rounds)"),
    *("Target", "Share of floor", "Peak MB, vitfast / peer"),
]
FIGURE_COLUMNS = ["Figure", "vitfast", "Peers", "Target"]
# Each line of the table of precisions, and the name of its record with a place for the precision.
BY_PRECISION = {
    "Speed of all-MiniLM-L6-v2, 128 tokens": "all-MiniLM-L6-v2, batch 1, {short} beside float32",
    "Speed of BERT-base, 128 tokens": "BERT-base, batch 1, {short} beside float32",
    "Speed of ViT-B/16, one picture": "ViT-B/16, batch 1, {short} beside float32",
    "Speed of one OSCAR+ caption": "A caption, frozen, {short} beside float32",
    "all-MiniLM-L6-v2: mean cosine": "all-MiniLM-L6-v2, {long}: mean cosine of 256 mean-pooled texts",
    "all-MiniLM-L6-v2: least cosine": "all-MiniLM-L6-v2, {long}: least cosine of 256 mean-pooled texts",
    "ViT-B/16: same top label": "vit-base-patch16-224, {long}: the same top label, of 100",
}
PRECISIONS = {"bfloat16": "bf16", "int8": "int8"}


def times(ratio: float) -> str:
    return f"{ratio:.3g}" if ratio < 999.5 else f"{ratio:.0f}"


def cells(name: str, row: Row) -> list[str]:
    row, peer, share = filled(row), fastest_peer(row), share_of_floor(row)
    return [
        name,
        duration(row["ms"]["vitfast"]),
        f"{peer}: {duration(row['ms'][peer])}",
        f"**{times(row['ratio'])}x**",
        f"{' to '.join(map(times, row['spread']))} ({row['rounds']})" if row["spread"] else "",
        verdict(row),
        f"{share:.0%}" if share else "",
        f"{row['peak_mb']['vitfast']:g} / {row['peak_mb'][peer]:g}",
    ]


def figure_cells(name: str, figure: Row) -> list[str]:
    peers = "; ".join(f"{peer}: {quantity(value, figure['unit'])}" for peer, value in figure["peers"].items())
    return [name, f"**{quantity(figure['value'], figure['unit'])}**", peers, figure_verdict(figure)]


def table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *(row[: len(columns)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def section(results: Results, picture: str | None = None) -> list[str]:
    parts = [f"## {results['hardware']}", f"{results['software']}."]
    parts += [f"![Ratios to the fastest peer]({picture})"] if picture else []
    kinds = [(results["rows"], COLUMNS, cells), (results.get("figures", {}), FIGURE_COLUMNS, figure_cells)]
    for group in sorted({record["group"] for records, _, _ in kinds for record in records.values()}):
        parts.append(f"### {group}")
        for records, columns, describe in kinds:
            lines = [describe(name, record) for name, record in records.items() if record["group"] == group]
            parts += [table(columns, lines)] if lines else []
    return parts


def headline_rows(results: Results) -> dict[str, Row]:
    """Chosen by the suites before anything is measured, so a row that loses is shown too."""
    return dict(sorted({row["headline"]: row for row in results["rows"].values() if row["headline"]}.items()))


def headline(results: Results, picture: str) -> list[str]:
    return [
        f"![Each family's main row beside its strongest peer]({picture})",
        f"{results['hardware']}; {results['software']}:",
        table(COLUMNS[:4], [cells(*pair) for pair in headline_rows(results).items()]),
    ]


def precisions(results: Results) -> list[str]:
    shown = {name: f"{times(row['ratio'])}x" for name, row in results["rows"].items()}
    shown |= {name: quantity(one["value"], one["unit"]) for name, one in results.get("figures", {}).items()}
    lines = [
        [label, *(shown.get(name.format(long=long, short=short), "") for long, short in PRECISIONS.items())]
        for label, name in BY_PRECISION.items()
    ]
    lines = [line for line in lines if any(line[1:])]
    return [f"{results['hardware']}:", table(["Beside float32", *PRECISIONS], lines)] if lines else []


def plot(rows: dict[str, Row], path: Path, with_targets: bool) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    labels, ratios = [label.replace("`", "") for label in rows], [row["ratio"] for row in rows.values()]
    figure = Figure(figsize=(5, 1 + 0.28 * len(rows)))
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for label, row in zip(labels, rows.values(), strict=True):
        end = max(1, row["ratio"], row["reach"] if with_targets else 1)
        axes.text(end, label, f"  {times(row['ratio'])}x {fastest_peer(row)}", va="center", fontsize=8)
    if with_targets:
        axes.scatter(
            [row["reach"] for row in rows.values()], labels, marker="|", color="black", label="target"
        )
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(rows) - 0.4, -0.6))
    ticks = [
        tick for tick in (0.5, 1, 2, 5, 10, 30, 100, 300) if min(0.9, *ratios) <= tick <= max(2, *ratios)
    ]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(axis="y", labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "vitfast", "svg.fonttype": "none"}):
        figure.savefig(path, bbox_inches="tight", metadata={"Date": None})


def rewrite(page: Path, parts: list[str]) -> None:
    """Replace what lies between a page's two markers."""
    before, start, _, end, after = re.split(r"(<!-- (?:end of )?benchmarks\.report -->)", page.read_text())
    page.write_text("\n\n".join([before + start, *parts, end + after]))


def main(root: Path = ROOT) -> None:
    sections, headlines, choices = [], [], []
    for file in sorted((root / "benchmarks" / "results").glob("*.json")):
        results = read(file)
        targeted = {f"{row['group']}: {name}": row for name, row in results["rows"].items() if row["reach"]}
        if targeted:
            plot(targeted, root / "docs" / f"{file.stem}.svg", with_targets=True)
        if results["rows"] or results["figures"]:
            sections += section(results, f"{file.stem}.svg" if targeted else None)
        choices += precisions(results)
        if rows := headline_rows(results):
            plot(rows, root / (picture := f"docs/{file.stem}-headline.svg"), with_targets=False)
            headlines += headline(results, picture)
    rewrite(root / "docs" / "performance.md", sections)
    rewrite(root / "docs" / "precision.md", choices)
    rewrite(root / "README.md", headlines)


if __name__ == "__main__":
    main()
