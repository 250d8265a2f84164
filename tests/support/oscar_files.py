"""Every task's files, in the original formats, about images whose colour and shape only a region tells."""

import base64
import json
import pickle
import random

import torch

from vitfast.io import write_tsv
from vitfast.oscar import BertConfig

COLOURS, SHAPES = ["red", "green", "blue", "pink"], ["cube", "ball", "ring", "star"]
WORDS = [*COLOURS, *SHAPES, "a", "what", "colour", "shape", "left", "right", "is", "thing", "zebra", "?", "."]
WIDTH = 14
SPLITS = {"train": range(100, 420), "val": range(500, 564)}


def colour(image):
    return COLOURS[image % 4]


def shape(image):
    return SHAPES[image // 4 % 4]


def caption(image):
    return f"a {colour(image)} {shape(image)}."


def regions(image):
    """One to three regions of noise, of which one also shows the colour and the shape."""
    draw = torch.Generator().manual_seed(image)
    features = 0.1 * torch.randn(1 + image % 3, WIDTH, generator=draw)
    features[int(torch.randint(len(features), (), generator=draw)), [image % 4, 4 + image // 4 % 4]] += 2
    return features


def encoded(features):
    return base64.b64encode(features.numpy().astype("<f4").tobytes()).decode()


def detections(*names):
    return [{"class": name, "rect": [0, 0, 9, 9], "conf": 0.9} for name in names]


def write_json(path, value):
    path.write_text(json.dumps(value))


def write_start(folder):
    """A config and a vocabulary, for --from-scratch."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    BertConfig(len(tokens), **sizes, attention_probs_dropout_prob=0.0, initializer_range=0.1).save_pretrained(
        folder
    )
    (folder / "vocab.txt").write_text("\n".join(tokens))


def write_all(root):
    write_start(root / "start")
    every = [image for images in SPLITS.values() for image in images]
    write_tsv(root / "features.tsv", [(i, len(regions(i)), encoded(regions(i))) for i in every])
    write_json(root / "imageid2idx.json", {image: row for row, image in enumerate(every)})
    write_tsv(root / "predictions.tsv", [(i, json.dumps({"objects": detections("thing")})) for i in every])
    write_tsv(
        root / "predictions_gt.tsv", [(i, json.dumps({"objects": detections(shape(i))})) for i in every]
    )
    ids = {answer: 70 - index for index, answer in enumerate(COLOURS + SHAPES)}  # not the logits' indices
    for prefix in ("trainval", "trainval_testdev_all"):
        (root / f"{prefix}_ans2label.pkl").write_bytes(pickle.dumps(ids))
    for task in ("gqa", "nlvr2"):
        torch.save({str(image): regions(image) for image in every}, root / f"{task}_img_frcnn_feats.pt")
    for split, images in SPLITS.items():
        _write_questions(root, split, images, ids)
        _write_captions(root, split, images)
        write_tsv(root / f"{split}_corpus.tsv", [(f"coco_{i}", f"coco_{i}", colour(i)) for i in images] * 4)
        paths = {"image_feature_path": {"coco": "."}, "image_label_path": {"coco": "."}}
        write_json(
            root / f"{split}_corpus.yaml", {"corpus": "coco", "corpus_file": f"{split}_corpus.tsv", **paths}
        )


def _write_questions(root, split, images, ids):
    questions = [
        {
            "q": f"what {kind.__name__}?",
            "o": "thing;thing",
            "an": [ids[kind(i)]],
            "img_id": i,
            "q_id": 2 * i + n,
        }
        for i in images
        for n, kind in enumerate((colour, shape))
    ]
    torch.save({image: regions(image) for image in images}, root / f"{split}_img_frcnn_feats.pt")
    write_json(root / f"{split}2014_qla_mrcnn.json", [{**question, "s": [0.9]} for question in questions])
    write_json(root / f"gqa_bal_qla_{split}.json", questions)
    draw, statements = random.Random(0), []
    red, other = ([i for i in images if (colour(i) == "red") == wanted] for wanted in (True, False))
    for image in images:
        for label in (0, 1):
            side, pair = (
                draw.choice(["left", "right"]),
                [draw.choice(draw.choice([red, other])) for _ in "lr"],
            )
            pair[side == "right"] = draw.choice(red if label else other)
            named = {"img_id": {"left": pair[0], "right": pair[1]}, "identifier": f"{split}-{image}-{label}"}
            statements.append({"q": f"{side} is red", "label": label, **named})
    write_json(root / f"nlvr2_{split}.json", statements)


def _write_captions(root, split, images):
    rows = [(i, json.dumps({"num_boxes": len(regions(i)), "features": encoded(regions(i))})) for i in images]
    write_tsv(root / f"{split}.feature.tsv", rows)
    write_tsv(root / f"{split}.label.tsv", [(i, json.dumps(detections("thing"))) for i in images])
    write_tsv(root / f"{split}.box.tsv", [(i, json.dumps(detections("zebra", "man"))) for i in images])
    write_json(root / f"{split}_caption.json", [{"image_id": str(i), "caption": caption(i)} for i in images])
    names = {kind: f"{split}.{kind.removeprefix('cbs_')}.tsv" for kind in ("feature", "label", "cbs_box")}
    lines = [f"{field}: {name}\n" for field, name in {**names, "caption": f"{split}_caption.json"}.items()]
    (root / f"{split}.yaml").write_text("".join(lines))
    torch.save({image: json.dumps([caption(image)]) for image in images}, root / f"{split}_captions.pt")
    (root / f"{split}_img_keys.tsv").write_text("".join(f"{image}\n" for image in images[:16]))
