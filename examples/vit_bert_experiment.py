"""A small, real ViT-BERT experiment, through vitfast's commands: two baselines and the method's three stages.

    sudo apt install dataset-fashion-mnist wordnet-base
    make vit-bert-experiment

The pictures are Fashion-MNIST (Zalando Research), and the text is the glosses of WordNet (Princeton
University). Run it again to go on after an interruption.
"""

import argparse
import contextlib
import gzip
import json
import random
import shlex
import statistics
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import ViTConfig

import vitfast.cli

FASHION, WORDNET = Path("/usr/share/datasets/fashion-mnist"), Path("/usr/share/wordnet")
CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
BERT = "google/bert_uncased_L-2_H-128_A-2"
SIZE, PATCH, HELD_OUT_GLOSSES = 28, 7, 5000
IMAGES, TEXT = "image/accuracy", "masked_tokens/accuracy"

STUDENT = (
    f"vit-bert pretrain --bert {BERT} --image-size {SIZE} --patch-size {PATCH} --channels 1 --no-augment "
    "--images data/train --eval-images data/t10k --text data/train.txt --eval-text data/held-out.txt "
    "--max-length 64 --batch-size 64 --text-batch-size 16"
)
TAUGHT = f"--image-teacher image-teacher --text-teacher {BERT} --alpha 0.5 --temperature 1"
ARMS = {  # the options of each, and the metrics that it is trained for
    "Images only": ("--only images", [IMAGES]),
    "Text only": ("--only text", [TEXT]),
    "Summed losses": ("--no-masking", [IMAGES, TEXT]),
    "+ distillation": (f"--no-masking {TAUGHT}", [IMAGES, TEXT]),
    "+ masking": (f"--beta 0.5 --delta 0.1 {TAUGHT}", [IMAGES, TEXT]),
}


def write_data(folder: Path) -> None:
    for split in ("train", "t10k"):
        pixels = gzip.decompress((FASHION / f"{split}-images-idx3-ubyte.gz").read_bytes())[16:]
        labels = gzip.decompress((FASHION / f"{split}-labels-idx1-ubyte.gz").read_bytes())[8:]
        for name in CLASSES:
            (folder / split / name).mkdir(parents=True, exist_ok=True)
        for index, picture in enumerate(np.frombuffer(pixels, np.uint8).reshape(-1, SIZE, SIZE)):
            Image.fromarray(picture).save(folder / split / CLASSES[labels[index]] / f"{index}.png")
    lines = [line for path in sorted(WORDNET.glob("data.*")) for line in path.read_text().splitlines()]
    glosses = sorted({line.partition(" | ")[2].strip() + ".\n" for line in lines if " | " in line})
    random.Random(0).shuffle(glosses)
    (folder / "train.txt").write_text("".join(glosses[HELD_OUT_GLOSSES:]))
    (folder / "held-out.txt").write_text("".join(glosses[:HELD_OUT_GLOSSES]))
    (folder / "complete").touch()


def trained(out: str, command: str) -> dict[str, float]:
    """The metrics of `vitfast COMMAND`, which is skipped if it has finished and resumed if it has begun."""
    metrics, command = Path(out, "metrics.json"), f"{command} --out {out} --resume --save-every 100 --keep 1"
    if not metrics.exists():
        print(f"\n$ vitfast {command}", file=sys.stderr)
        if status := vitfast.cli.main(shlex.split(command)):
            sys.exit(status)
    return json.loads(metrics.read_text())


def train_teachers(steps: int) -> dict[str, float]:
    """The ViT has the student's width and depth, and sees six times as many pictures."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    ViTConfig(**sizes, image_size=SIZE, patch_size=PATCH, num_channels=1).save_pretrained("untrained-vit")
    vit = trained(
        "image-teacher",
        "vit finetune --model untrained-vit --from-scratch --train data/train --eval data/t10k --no-augment "
        f"--steps {3 * steps} --batch-size 128 --lr 1e-3",
    )
    # With norm "post" and no learning, the student's text path is the published BERT.
    bert = trained("text-teacher", f"{STUDENT} --only text --norm post --steps 1 --lr 0")
    return {IMAGES: vit["accuracy"], TEXT: bert[TEXT]}


def train_students(name: str, steps: int, seeds: int) -> list[str]:
    """A row of the table: the mean and the standard deviation over the seeds."""
    (options, metrics), folder = ARMS[name], name.strip("+ ").lower().replace(" ", "-")
    command = f"{STUDENT} {options} --steps {steps} --interval {max(steps // 20, 1)} --lr 1e-3"
    runs = [trained(f"{folder}-{seed}", f"{command} --seed {seed}") for seed in range(seeds)]
    cells = {IMAGES: "", TEXT: ""}
    for metric in metrics:
        percents = [100 * run[metric] for run in runs]
        cells[metric] = f"{statistics.mean(percents):.1f} ± {statistics.stdev(percents):.1f}"
    return [name, *cells.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/vit-bert-experiment"))
    parser.add_argument("--steps", type=int, default=300, help="of each student")
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 101), metavar="N")
    args = parser.parse_args()
    if not (FASHION.is_dir() and WORDNET.is_dir()):
        sys.exit("The data is missing. Install it with: sudo apt install dataset-fashion-mnist wordnet-base")

    (out := args.out / f"{args.steps}-steps").mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(out):
        if not Path("data/complete").exists():
            write_data(Path("data"))
        teachers = train_teachers(args.steps)
        rows = [["", "Image accuracy (%)", "Masked-token accuracy (%)"], ["---"] * 3]
        rows += [train_students(name, args.steps, args.seeds) for name in ARMS]
    rows.append(["Each teacher", *(f"{100 * value:.1f}" for value in teachers.values())])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (out / "results.md").write_text(table, encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main()
