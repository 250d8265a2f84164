"""A tiny BERT and ViT, and pictures and text in which there is something to learn."""

import random

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.twins import tiny_bert, tiny_vit
from vitfast.vit_bert import ViTBert

COLOURS = ["blue", "green", "red"]
SENTENCES = [
    "the sky is blue .",
    "grass is green .",
    "a rose is red !",
    "good cats purr .",
    "bad dogs bark .",
]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(SENTENCES).split()))]


def tokenizer(words=WORDS):
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


def roughened(model):
    """Fresh biases are zero and fresh norms are one, which would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def bert(**changes):
    return roughened(transformers.BertForMaskedLM(tiny_bert(max_position_embeddings=32, **changes)))


def vit(labels=COLOURS, **changes):
    config = tiny_vit(id2label=dict(enumerate(labels)), num_labels=len(labels), **changes)
    return roughened(transformers.ViTForImageClassification(config))


def student(source=None, **settings):
    model = ViTBert.from_bert(source or bert(), image_size=12, patch_size=4, **settings)
    model.add_head("image", COLOURS)
    return model


def make_world(folder):
    torch.manual_seed(0)
    generator, choose = np.random.default_rng(0), random.Random(0).choices
    for part in (bert(vocab_size=len(WORDS)), tokenizer()):
        part.save_pretrained(folder / "bert")
    vit(COLOURS[::-1]).save_pretrained(folder / "vit")
    for split, count in (("train", 12), ("held-out", 7)):
        for channel, colour in enumerate(COLOURS[::-1]):
            (folder / split / colour).mkdir(parents=True)
            for index in range(count):
                pixels = generator.integers(0, 128, (14, 18, 3)) + 100 * np.eye(3)[channel]
                Image.fromarray(pixels.astype(np.uint8)).save(folder / split / colour / f"{index}.png")
        lines = (f"{word} " * 20 for word in choose(WORDS[5:], k=5 * count))  # a token is like its neighbours
        (folder / f"{split}.txt").write_text("\n".join(lines))
    return folder


def pretraining(world, out, *extra):
    """The arguments of a short run that uses every part of the method."""
    options = {
        **{"images": world / "train", "text": world / "train.txt", "bert": world / "bert", "out": out},
        **{"eval-images": world / "held-out", "eval-text": world / "held-out.txt"},
        **{"image-teacher": world / "vit", "text-teacher": world / "bert", "alpha": 0.3, "temperature": 2},
        **{"image-size": 12, "patch-size": 4, "max-length": 16, "batch-size": 8, "text-batch-size": 4},
        **{"steps": 12, "interval": 2, "lr": 1e-3, "device": "cpu"},
    }
    return [
        "vit-bert",
        "pretrain",
        *(f"--{name}={value}" for name, value in options.items()),
        *map(str, extra),
    ]
