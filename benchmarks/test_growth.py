"""The commands, on ten times the data.

Each runs on a tiny model in a process of its own, on some data and then on ten times as much. Training takes
one step, which follows the reading and checking of all its data. Scoring and prediction go through all of it.
A third run, on next to no data, gives the time to start, which is taken out of both.
"""

import base64
import contextlib
import io
import json
import multiprocessing
import resource
import time

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.detectors import random_detector
from tests.support.oscar_files import write_start
from tests.vit_bert.world import SENTENCES, make_world
from vitfast.cli import main
from vitfast.io import write_tsv

ROWS, PER_PICTURE = 5000, 10  # of texts and questions at the smaller size, and how many are of one picture
SLACK = 20  # MB, by which two runs' allocators may differ
MOST_TIME = 13  # for ten times the work, with room for sorting it
NOISE = 0.1  # seconds, by which two starts may differ. The smaller run counts as at least that long

STEP = "--steps 1 --batch-size 4 --out OUT"
OSCAR = "--model start --from-scratch --max-img-seq-length 2"
LENGTHS = "--max-seq-length 12 --max-seq-a-length 8 --max-gen-length 4"
STUDENT = "--bert bert --image-size 12 --patch-size 4 --max-length 16"

# By the name of its output, which a later command may read: the command, and the bytes that it may hold for
# each of `ROWS`. In a command, @ is the data's folder.
COMMANDS = {
    "patches": (f"vit pretrain --model vit --train @/pictures {STEP}", 100),
    "vit": (f"vit finetune --model vit --train @/pictures {STEP}", 100),
    "scores": ("vit evaluate --model @/vit --data @/pictures", 100),
    "labels": ("classify @/pictures --model @/vit", 200),
    "bert": (f"bert finetune --model bert --train @/table.tsv --max-length 16 {STEP}", 1000),
    "glue.tsv": ("bert predict --model @/bert --data @/table.tsv --batch-size 256 --out OUT", 1000),
    "joint": (f"vit-bert pretrain {STUDENT} --images @/pictures --text @/table.tsv --no-masking {STEP}", 100),
    "corpus.yaml": (
        "oscar corpus --features @ --captions @/captions.json --questions @/q.json --out OUT",
        1000,
    ),
    "pretrained": (f"oscar pretrain {OSCAR} --train @/corpus.yaml {STEP}", 200),
    "vqa": (f"oscar finetune vqa {OSCAR} --train @/q.json --max-seq-length 12 {STEP}", 1000),
    "answers.json": ("oscar predict vqa --model @/vqa --data @/q.json --out OUT", 1000),
    "retrieval": (f"oscar finetune retrieval {OSCAR} --train @/captions.json {STEP}", 500),
    "captioner": (f"oscar finetune caption {OSCAR} {LENGTHS} --train @/all.yaml {STEP}", 500),
    "told.json": ("oscar predict caption --model @/captioner --data @/all.yaml --out OUT", 200),
    "merged": ("vinvl merge --base @/boxes.json @/pictures 1 --min-instances 1 --out OUT", 2000),
    "trained": (f"vinvl train --data @/merged --detector detector {STEP}", 100),
    "regions": ("extract @/pictures/few --detector detector --out OUT", 100),
}


def write_data(folder, rows):
    keys = range(rows // PER_PICTURE)
    names = [f"{'few' if key % 10 == 0 else 'many'}/{key}.png" for key in keys]
    for name in names:
        (path := folder / "pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), "teal").save(path)
    texts = [(row % len(keys), f"{SENTENCES[row % 5]} {row}", "ab"[row % 2]) for row in range(rows)]
    (folder / "table.tsv").write_text(
        "text\tlabel\n" + "".join(f"{text}\t{label}\n" for _, text, label in texts)
    )

    values = base64.b64encode(np.ones((2, 2054), "<f4").tobytes()).decode()
    write_tsv(
        folder / "all.feature.tsv", ((key, json.dumps({"num_boxes": 2, "features": values})) for key in keys)
    )
    write_tsv(folder / "all.label.tsv", ((key, '[{"class": "thing"}]') for key in keys))
    files = {
        "all.yaml": {"feature": "all.feature.tsv", "label": "all.label.tsv", "caption": "captions.json"},
        "captions.json": [{"image_id": key, "caption": text} for key, text, _ in texts],
        "q.json": [{"img_id": key, "q": text, "an": [label]} for key, text, label in texts],
        "boxes.json": {
            "categories": [{"id": 1, "name": "thing"}],
            "images": [{"id": key, "file_name": names[key], "width": 32, "height": 32} for key in keys],
            "annotations": [{"image_id": key, "category_id": 1, "bbox": [1, 2, 20, 20]} for key, *_ in texts],
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def cost(root, words):
    """The peak memory in MB and the processor's seconds, of a process that has imported everything."""
    torch.set_num_threads(1)
    with contextlib.chdir(root), contextlib.redirect_stdout(io.StringIO()):
        assert main(words) == 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, time.process_time()


@pytest.mark.cpu_row
def test_growth(record, tiny, tmp_path):
    write_start(make_world(tmp_path) / "start")
    random_detector().save_pretrained(tmp_path / "detector")
    sizes = (40, 80) if tiny else (40, ROWS, 10 * ROWS)
    for rows in sizes:
        write_data(tmp_path / str(rows), rows)

    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "vitfast.oscar", "vitfast.vinvl", "torch.utils.tensorboard"])
    with processes.Pool(1, maxtasksperchild=1) as pool:
        for out, (line, each) in COMMANDS.items():
            lines = (line.replace("OUT", f"@/{out}").replace("@", str(rows)) for rows in sizes)
            costs = [pool.apply(cost, (tmp_path, words.split())) for words in lines]
            start, small, large = costs[0][1], *costs[-2:]
            name = f"`{line.split(' --')[0].split(' @')[0]}`"
            needed = each * (sizes[-1] - sizes[-2]) / 1e6
            record(f"{name}, memory added", max(large[0] - small[0], 0), "MB", at_most=round(SLACK + needed))
            growth = max(large[1] - start, NOISE) / max(small[1] - start, NOISE)
            record(f"{name}, time after the start", growth, "x", at_most=MOST_TIME)
