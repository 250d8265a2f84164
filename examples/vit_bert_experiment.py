"""A small, real ViT-BERT experiment: summed losses, plus distillation, plus gradient masking.

    sudo apt install dataset-fashion-mnist wordnet-base
    make vit-bert-experiment

The pictures are Fashion-MNIST (Zalando Research), and the text is the glosses of WordNet (Princeton
University). Run it again to go on after an interruption.
"""

import argparse
import gzip
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib import pyplot
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import ViTConfig, ViTImageProcessorPil

from vitfast import cli
from vitfast.training import Settings, Task, train
from vitfast.vit import ViTForImageClassification

FASHION, WORDNET = Path("/usr/share/datasets/fashion-mnist"), Path("/usr/share/wordnet")
CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
BERT = "google/bert_uncased_L-2_H-128_A-2"
SIZE, PATCH, TOKENS, HELD_OUT_GLOSSES = 28, 7, 64, 5000
METRICS = {"image/accuracy": "Image accuracy", "masked_tokens/accuracy": "Masked-token accuracy"}


def read_fashion(split):
    """(N,28,28) pixels and (N) labels, from the bytes after each file's header."""
    pixels = gzip.decompress((FASHION / f"{split}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((FASHION / f"{split}-labels-idx1-ubyte.gz").read_bytes())[8:]
    return np.frombuffer(pixels, np.uint8).reshape(-1, SIZE, SIZE), np.frombuffer(labels, np.uint8)


def write_data(folder):
    for split in ("train", "t10k"):
        for name in CLASSES:
            (folder / split / name).mkdir(parents=True, exist_ok=True)
        for index, (pixels, label) in enumerate(zip(*read_fashion(split), strict=True)):
            Image.fromarray(pixels).save(folder / split / CLASSES[label] / f"{index}.png")
    lines = [line for path in sorted(WORDNET.glob("data.*")) for line in path.read_text().splitlines()]
    glosses = sorted({line.partition(" | ")[2].strip() + ".\n" for line in lines if " | " in line})
    random.Random(0).shuffle(glosses)
    (folder / "train.txt").write_text("".join(glosses[HELD_OUT_GLOSSES:]))
    (folder / "held-out.txt").write_text("".join(glosses[:HELD_OUT_GLOSSES]))


class TrainTeacher(Task):
    """A ViT of the student's width and depth, which sees only pictures, and sees them for longer."""

    def __init__(self):
        config = ViTConfig(
            image_size=SIZE,
            patch_size=PATCH,
            num_channels=1,
            hidden_size=128,
            intermediate_size=512,
            num_hidden_layers=2,
            num_attention_heads=4,
            id2label=dict(enumerate(CLASSES)),
        )
        super().__init__(ViTForImageClassification(config), self.examples("train"))

    def examples(self, split):
        pixels, labels = map(torch.tensor, read_fashion(split))
        return torch.utils.data.TensorDataset(pixels[:, None] / 127.5 - 1, labels.long())

    def losses(self, batch):
        return {"loss": self.model(batch[0], labels=batch[1]).loss}

    def evaluate(self, run):
        def right(batch):
            return (self.model(batch[0]).logits.argmax(dim=1) == batch[1]).tolist()

        return {"image/accuracy": np.mean(run.map(right, self.examples("t10k"), self.collate))}

    def save(self, folder):
        super().save(folder)
        ViTImageProcessorPil(size=SIZE, image_mean=[0.5], image_std=[0.5]).save_pretrained(folder)


def vit_bert(command, **options):
    flags = [f"--{name.replace('_', '-')}" + ("" if v is True else f"={v}") for name, v in options.items()]
    if status := cli.main(["vit-bert", command, *flags]):
        sys.exit(status)


def score_text_teacher(out):
    """With norm="post" and no training, the text path is the teacher itself."""
    vit_bert(
        "pretrain",
        **data_options(out) | {"out": out / "text-teacher", "norm": "post", "no_masking": True},
        **{"steps": 1, "lr": 0},
    )
    return {"masked_tokens/accuracy": metrics_of(out / "text-teacher")["masked_tokens/accuracy"]}


def data_options(out):
    return {
        "images": out / "data/train",
        "eval_images": out / "data/t10k",
        "text": out / "data/train.txt",
        "eval_text": out / "data/held-out.txt",
        "bert": BERT,
        "image_size": SIZE,
        "patch_size": PATCH,
        "channels": 1,
        "no_augment": True,
        "max_length": TOKENS,
        "batch_size": 64,
        "text_batch_size": 16,
        "resume": True,
    }


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def plot(runs, teachers, path):
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    logs = {name: EventAccumulator(str(folder / "logs")).Reload() for name, folder in runs.items()}
    for axis, (metric, title) in zip(axes, METRICS.items(), strict=True):
        for name, log in logs.items():
            points = log.Scalars(f"eval/{metric}")
            axis.plot([p.step for p in points], [100 * p.value for p in points], marker="o", label=name)
        axis.axhline(100 * teachers[metric], color="grey", linestyle="--", label="teacher")
        axis.set(title=f"{title}, held out (%)", xlabel="step")
    axes[0].legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/vit-bert-experiment"))
    parser.add_argument(
        "--steps", type=int, default=800, help="of each student; the teacher takes 3 times that"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    out, steps = args.out, args.steps
    if not (FASHION.is_dir() and WORDNET.is_dir()):
        sys.exit("The data is missing. Install it with: sudo apt install dataset-fashion-mnist wordnet-base")
    if not (out / "data/held-out.txt").exists():
        write_data(out / "data")

    torch.manual_seed(args.seed)
    recipe = {"steps": 3 * steps, "batch_size": 128, "lr": 1e-3, "seed": args.seed, "resume": True}
    teachers = train(TrainTeacher(), Settings(out=out / "image-teacher", **recipe)) | score_text_teacher(out)

    common = data_options(out) | {"steps": steps, "lr": 1e-3, "seed": args.seed, "eval_every": steps // 4}
    taught = {"image_teacher": out / "image-teacher", "text_teacher": BERT, "alpha": 0.5, "temperature": 1}
    arms = {
        "summed losses": {"no_masking": True},
        "+ distillation": {"no_masking": True, **taught},
        "+ masking": {"beta": 0.5, "delta": 0.1, "interval": max(steps // 20, 1), **taught},
    }
    runs = {name: out / name.strip("+ ").replace(" ", "-") for name in arms}
    for name, options in arms.items():
        vit_bert("pretrain", out=runs[name], **common, **options)

    results = {name: metrics_of(folder) for name, folder in runs.items()} | {"each teacher": teachers}
    rows = [["", *METRICS.values()], ["---"] * 3]
    rows += [[name, *(f"{found[metric]:.1%}" for metric in METRICS)] for name, found in results.items()]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (out / "results.md").write_text(table)
    plot(runs, teachers, out / "results.png")
    print(f"{table}The plot is {out / 'results.png'}")


if __name__ == "__main__":
    main()
