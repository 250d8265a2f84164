"""Each command on a GPU gives what it gives on the CPU."""

import json
import math
from pathlib import Path

import pytest

from tests.support.counting import noting_waits
from vitfast.oscar._tasks.captioning import Captioning

pytestmark = pytest.mark.gpu

FRESH = "--model start --from-scratch --out model --steps 3 --batch-size 4 --max-img-seq-length 3"
CAPTIONS = f"{FRESH} --train train.yaml --max-seq-length 9 --max-seq-a-length 7 --max-gen-length 5"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_pretraining(oscar, dtype):
    data = "--train train_corpus.yaml --valid val_corpus.yaml --max-seq-length 6"
    oscar(f"pretrain {FRESH} {data} --device cuda --dtype {dtype}")
    assert all(map(math.isfinite, json.loads(Path("model/metrics.json").read_text()).values()))


@pytest.mark.parametrize(
    ("task", "file", "flags"),
    [
        ("vqa", "val2014_qla_mrcnn.json", ""),
        ("nlvr2", "nlvr2_val.json", ""),
        ("retrieval", "val_captions.pt", "--image-keys val_img_keys.tsv"),
    ],
)
def test_classifiers(oscar, task, file, flags):
    oscar(f"finetune {task} {FRESH} --train {file} --max-seq-length 8 --device cuda")
    found, expected = (
        oscar(f"evaluate {task} --model model --data {file} {flags} --device {device}")
        for device in ("cuda", "cpu")
    )
    assert found == pytest.approx(expected, abs=0.07)  # rounding may decide one near-tie of 16


@pytest.mark.parametrize("task", ["caption", "nocaps"])
def test_captions(oscar, task):
    oscar(f"finetune {task} {CAPTIONS} --device cuda")
    oscar(f"finetune {task} --scst --model model --train val.yaml --out new --steps 1 --device cuda")
    confidences = []
    for device in ("cuda", "cpu"):
        oscar(f"predict {task} --model new --data val.yaml --out x.tsv --batch-size 64 --device {device}")
        rows = Path("x.tsv").read_text().splitlines()
        confidences.append([json.loads(row.split("\t")[1])[0]["conf"] for row in rows])
    assert confidences[0] == pytest.approx(confidences[1], abs=1e-3)


@pytest.mark.parametrize(
    "flags", ["--set drop_worst_after=0", "--set drop_worst_after=0 --accumulate 2", "--accumulate 2"]
)
def test_a_pass_of_caption_training_never_waits(oscar, monkeypatch, flags):
    step, passes = Captioning.step, []

    def watched(*arguments):
        with noting_waits("cuda") as waits:
            values = step(*arguments)
        passes.append(waits)
        return values

    monkeypatch.setattr(Captioning, "step", watched)
    oscar(f"finetune caption {CAPTIONS} --device cuda {flags}")
    assert passes[1:] == [[], []]  # in the first, libraries set themselves up
