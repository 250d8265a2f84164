"""Ranks the product's inner loops on processors that are not at hand, by llvm-mca's models of them.

It is a model and no timing: every load is taken to hit L1. Run it as `make rank-loops`.
"""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

CSRC = Path(__file__).parent.parent / "csrc"
OPTIONS = "-std=c++20 -O3 -fno-strict-aliasing -ffp-contract=off -S -o - -x c++ -"
TURN = 4 * 6 * 16  # steps x rows x columns, with either instruction set
LABEL_OR_JUMP = re.compile(r"^(?:\.L\w+:|\t(?:j\w+|b|b\.?(?:eq|ne|[gl][te]|hi|ls)|[ct]bn?z)\t.*)$", re.M)


class Build(NamedTuple):
    compiler: str
    header: str
    target: str  # llvm-mca's options
    models: list[str]
    tiles: dict[str, int]  # and the values in a word of each


SHARED = {"VectorTile<Float32Dot>": 1, "VectorTile<WidenedBf16Dot>": 2, "VectorTile<WidenedInt8Dot>": 4}
BUILDS = {
    "neon": Build(
        "aarch64-linux-gnu-g++ -DVITFAST_LANES=4 -DVITFAST_NEON",
        "arm_units.h",
        "-mtriple=aarch64 -mattr=+dotprod,+i8mm,+bf16",
        ["neoverse-n1", "neoverse-n2", "neoverse-v2"],
        SHARED | {"VectorTile<Int8Dot>": 4, "SquareTile<Int8Square>": 4, "SquareTile<Bf16Square>": 2},
    ),
    "avx2": Build(
        "x86_64-linux-gnu-g++ -DVITFAST_LANES=8 -mavx2 -mfma",
        "x86_units.h",
        "-mtriple=x86_64",
        ["skylake", "znver3"],
        SHARED | {"VectorTile<PairedInt8Dot>": 4},
    ),
}


def inner_loop(isa: str, build: Build, tile: str) -> str:
    """The longest run of instructions with no jump in it, which is one turn of a whole tile."""
    source = f"""#include "cpu/product/{build.header}"
        using namespace vitfast::{isa};
        void whole_tile(Block& block) {{ multiply_rows<{tile}, kTileRows>(block); }}"""
    command = [*build.compiler.split(), f"-DVITFAST_ISA={isa}", f"-I{CSRC}", *OPTIONS.split()]
    assembly = subprocess.check_output(command, input=source, text=True)
    runs = (re.findall(r"^\s*[a-z]\w+\s.*$", run, re.M) for run in LABEL_OR_JUMP.split(assembly))
    return "\n".join(max(runs, key=lambda run: sum(bool(re.search("ml|mul|madd|dot", x)) for x in run)))


def cycles(loop: str, target: str, model: str) -> float:
    command = ["llvm-mca", *target.split(), f"-mcpu={model}", "-iterations=100"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True)
    total = re.search(r"Total Cycles: +(\d+)", report.stdout)
    if not total or "not a recognized processor" in report.stderr:
        raise SystemExit(f"llvm-mca cannot model this loop on {model}. LLVM 19 can.\n{report.stderr}")
    return int(total[1]) / 100


def main() -> None:
    for isa, build in BUILDS.items():
        print(
            f"\n{isa + ', multiply-adds a cycle':<30}", *(f"{x:>12}" for x in [*build.models, "stack uses"])
        )
        for tile, per_word in build.tiles.items():
            loop = inner_loop(isa, build, tile)
            rates = (TURN * per_word / cycles(loop, build.target, model) for model in build.models)
            spills = len(re.findall(r"\[sp|%r[sb]p\)", loop))
            print(f"{tile:<30}", *(f"{rate:12.1f}" for rate in rates), f"{spills:12}", flush=True)


if __name__ == "__main__":
    main()
