"""How the engine would share a layer among many threads. It is a model, and nothing here is timed.

    python -m benchmarks.partition

A cell has three figures, for one frozen float32 layer:

- the threads that the engine takes;
- the largest share: the multiply-adds on the longest path from barrier to barrier, over an even share;
- the barriers that a thread waits at.

It knows nothing of caches, of memory's bandwidth or of what a barrier costs, and counts no norm or softmax.
"""

import subprocess
import tempfile
from pathlib import Path

import torch

from tests.support import engine
from tests.support.programs import encoder
from vitfast.ops import steps

THREADS = (4, 8, 16, 32, 64)
MODELS = {"MiniLM": (384, 1536, 32), "BERT-base": (768, 3072, 64)}  # widths: stream, MLP and head
SHAPES = ((1, 16), (1, 128), (1, 512), (8, 128), (32, 64))


def cell(program: Path, call: Path, threads: int) -> str:
    taken, share, barriers = subprocess.check_output([program, call, str(threads)], text=True).split()
    return f"{taken} / {float(share) * int(taken):.2f} / {barriers}"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sources = [source for source in engine.SOURCES if source.name != "units.cpp"]
        sources.append(Path(__file__).with_suffix(".cpp"))
        program, call = (
            engine.build(Path(folder, "partition"), sources, "-Og", "-fopenmp"),
            Path(folder, "call"),
        )
        print(
            "A model, not a timing: threads taken / largest share over an even one / barriers, in one layer\n"
        )
        print("| Layer |", " | ".join(f"{count} threads" for count in THREADS), "|")
        print("|---" * (1 + len(THREADS)) + "|")
        for name, widths in MODELS.items():
            layer = encoder(1, *widths)
            for batch, length in SHAPES:
                tokens = steps.Batch({"x0": torch.randn(batch * length, widths[0])}, batch)
                engine.record(call, layer, "out", tokens)
                cells = (cell(program, call, count) for count in THREADS)
                print(f"| {name}, {batch} x {length} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
