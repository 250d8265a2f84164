"""Rewrites the figures in docs/performance.md, docs/precision.md and the README from the results files."""

import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks.results import (
    RUNTIMES,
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
KINDS = "rows", "figures"
# Each line of the table of precisions, and the name of its record with a place for the precision. Rows of
# one line are timed in one race, so their times can be compared.
BY_PRECISION = {
    "Speed of all-MiniLM-L6-v2, 128 tokens": "all-MiniLM-L6-v2, 1 x 128, {short}",
    "Speed of BERT-base, 128 tokens": "BERT-base, 1 x 128, {short}",
    "Speed of ViT-B/16, one picture": "ViT-B/16, batch 1, {short}",
    "Speed of one OSCAR+ caption": "Captions, 1 image, 5 beams, 20 tokens, {short}, frozen",
    "all-MiniLM-L6-v2: mean cosine": "all-MiniLM-L6-v2, {long}: mean cosine of 256 mean-pooled texts",
    "all-MiniLM-L6-v2: least cosine": "all-MiniLM-L6-v2, {long}: least cosine of 256 mean-pooled texts",
    "ViT-B/16: same top label": "vit-base-patch16-224, {long}: the same top label, of 100",
}
PRECISIONS = {"bfloat16": "bf16", "int8": "int8"}
WEAK_PRODUCT = 0.5  # of the multiply-add rate
INFLATED = (
    "† Here torch's own product reaches under half of the processor's multiply-add rate{}, which inflates a "
    "ratio to a peer that runs on it. Expect less on other processors."
)


def times(ratio: float) -> str:
    return f"{ratio:.3g}" if ratio < 999.5 else f"{ratio:.0f}"


def is_inflated(row: Row) -> bool:
    return (row.get("torch_product") or 1) < WEAK_PRODUCT


def ratio(row: Row) -> str:
    return f"**{times(row['ratio'])}x**{' †' * is_inflated(row)}"


def note(rows: Iterable[Row]) -> list[str]:
    """To stand under a table of these rows."""
    shares = sorted({row["torch_product"] for row in rows if is_inflated(row)})
    return [INFLATED.format(f" ({', '.join(f'{share:.0%}' for share in shares)})")] if shares else []


def cells(name: str, row: Row) -> list[str]:
    row, peer, share = filled(row), fastest_peer(row), share_of_floor(row)
    return [
        name,
        duration(row["ms"]["vitfast"]),
        f"{peer}: {duration(row['ms'][peer])}",
        ratio(row),
        f"{' to '.join(map(times, row['spread']))} ({row['rounds']})" if row["spread"] else "",
        verdict(row),
        f"{share:.0%}" if share else "",
        f"{row['peak_mb']['vitfast']:g} / {row['peak_mb'][peer]:g}",
    ]


def figure_cells(name: str, figure: Row) -> list[str]:
    peers = "; ".join(f"{peer}: {quantity(value, figure['unit'])}" for peer, value in figure["peers"].items())
    return [name, f"**{quantity(figure['value'], figure['unit'])}**", peers, figure_verdict(figure)]


def table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def section(results: Results, picture: str | None = None) -> list[str]:
    parts = [f"## {results['hardware']}", f"{results['software']}."]
    parts += [f"![Ratios to the fastest peer]({picture})"] if picture else []
    for group in sorted({record["group"] for kind in KINDS for record in results.get(kind, {}).values()}):
        rows, figures = (
            {name: record for name, record in results.get(kind, {}).items() if record["group"] == group}
            for kind in KINDS
        )
        parts.append(f"### {group}")
        parts += (
            [table(COLUMNS, [cells(*pair) for pair in rows.items()]), *note(rows.values())] if rows else []
        )
        parts += [table(FIGURE_COLUMNS, [figure_cells(*pair) for pair in figures.items()])] if figures else []
    return parts


def headlines(machines: list[Results]) -> dict[str, list[Row | None]]:
    """Each README row on each machine. The suites choose them beforehand, so a row that loses is shown too.

    Those that race another runtime come first: they have the strongest peers.
    """
    each = [
        {row["headline"]: row for row in results["rows"].values() if row["headline"]} for results in machines
    ]
    found = {label: [rows.get(label) for rows in each] for label in sorted(set().union(*each))}

    def races_torch(label: str) -> bool:
        return not any(row and fastest_peer(row).startswith(RUNTIMES) for row in found[label])

    return {label: found[label] for label in sorted(found, key=races_torch)}


def overview(machines: list[Results]) -> list[str]:
    """One column for each machine, and the range over them."""
    machines = [results for results in machines if headlines([results])]
    lines, shown, several = [], [], len(machines) > 1
    for label, rows in headlines(machines).items():
        shown += (measured := [row for row in rows if row])
        ratios = [row["ratio"] for row in measured]
        extremes = dict.fromkeys(f"{times(end)}x" for end in (min(ratios), max(ratios)))
        each = [
            f"{ratio(row)} {fastest_peer(row)}; {duration(row['ms']['vitfast'])}" if row else "not measured"
            for row in rows
        ]
        lines.append([label, *[" to ".join(extremes)] * several, *each])
    columns = ["Work", *["Range"] * several, *(results["hardware"] for results in machines)]
    legend = "Each cell has the ratio, the fastest peer, and vitfast's own time."
    return [table(columns, lines), legend, *note(shown)] if lines else []


def precisions(results: Results) -> list[str]:
    def cell(name: str, long: str, short: str) -> str:
        if figure := results["figures"].get(name.format(long=long, short=short)):
            return quantity(figure["value"], figure["unit"])
        narrow, wide = (
            results["rows"].get(name.format(long=long, short=each)) for each in (short, "float32")
        )
        return f"{times(wide['ms']['vitfast'] / narrow['ms']['vitfast'])}x" if narrow and wide else ""

    lines = [
        [label, *(cell(name, *pair) for pair in PRECISIONS.items())] for label, name in BY_PRECISION.items()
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


def rewrite(page: Path, parts: list[str], marker: str = "benchmarks.report") -> None:
    """Replace what lies between a page's two markers, if it has them."""
    start, end = f"<!-- {marker} -->", f"<!-- end of {marker} -->"
    block = "\n\n".join([start, *parts, end])
    page.write_text(re.sub(f"(?s){re.escape(start)}.*{re.escape(end)}", lambda _: block, page.read_text()))


def main(root: Path = ROOT) -> None:
    docs, sections, choices = root / "docs", [], []
    machines = {file.stem: read(file) for file in sorted((root / "benchmarks" / "results").glob("*.json"))}
    for name, results in machines.items():
        targeted = {f"{row['group']}: {work}": row for work, row in results["rows"].items() if row["reach"]}
        if targeted:
            plot(targeted, docs / f"{name}.svg", with_targets=True)
        if results["rows"] or results["figures"]:
            sections += section(results, f"{name}.svg" if targeted else None)
        choices += precisions(results)
    summary, picture = overview([*machines.values()]), []
    if found := headlines([*machines.values()]):
        least = {
            label: min(filter(None, rows), key=lambda row: row["ratio"]) for label, rows in found.items()
        }
        plot(least, docs / "headline.svg", with_targets=False)
        picture = [
            "![Each job beside its strongest peer, on the processor where it gains least](docs/headline.svg)"
        ]
    rewrite(docs / "performance.md", sections)
    rewrite(docs / "performance.md", summary, "benchmarks.report overview")
    rewrite(docs / "precision.md", choices)
    rewrite(root / "README.md", picture + summary)


if __name__ == "__main__":
    main()
