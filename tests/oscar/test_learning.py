"""Each task through the commands: a tiny model learns what only regions tell, and is tried on new images."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch

from tests.support.oscar_files import SPLITS, caption, colour, regions, shape
from vitfast.io import TsvFile
from vitfast.oscar._inputs import Image
from vitfast.oscar._pipeline import Pipeline

FRESH = "--model start --from-scratch --out model --dropout 0 --warmup 10 --max-img-seq-length 3"
HELD_OUT = SPLITS["val"]


def read(name):
    return json.loads(Path(name).read_text())


def pictures(images):
    return [Image(regions(image), ["thing"], [0.9]) for image in images]


@pytest.mark.slow
def test_pretraining_then_fine_tuning(oscar):
    data = "--train train_corpus.yaml --valid val_corpus.yaml --max-seq-length 6"
    wider = "--set hidden_size=64 num_attention_heads=8 initializer_range=0.12"
    oscar(f"pretrain {FRESH} {data} {wider} --steps 500 --batch-size 32 --lr 2e-3")
    metrics = read("model/metrics.json")
    assert metrics["token_accuracy"] > 0.55  # 0.25 without the regions
    assert metrics["contrast_accuracy"] > 0.68  # 0.5 without them; a quarter of the swaps change no word
    assert oscar("evaluate pretrain --model model --data val_corpus.yaml") == metrics
    torch.save({image: [colour(image)] for image in HELD_OUT[:4]}, "colours.pt")
    Path("four.txt").write_text("\n".join(map(str, HELD_OUT[:4])))
    data = "--data colours.pt --labels predictions_gt.tsv --image-keys four.txt"
    zero_shot = oscar(f"evaluate retrieval --model model {data}")
    assert zero_shot["image_to_text_R@1"] == zero_shot["text_to_image_R@1"] == 1  # 1 in 4 by chance
    data = "--train gqa_bal_qla_train.json --valid gqa_bal_qla_val.json --max-seq-length 8"
    oscar(f"finetune gqa --model model --out tuned {data} --steps 40 --batch-size 16 --lr 3e-3 --dropout 0")
    assert read("tuned/metrics.json")["accuracy"] > 0.5


@pytest.mark.parametrize(
    ("task", "file", "best", "fields"),
    [
        ("vqa", "{}2014_qla_mrcnn.json", 0.9, ("question_id", "answer")),
        ("gqa", "gqa_bal_qla_{}.json", 1.0, ("questionId", "prediction")),
    ],
)
def test_question_answering(oscar, task, file, best, fields):
    train, valid = file.format("train"), file.format("val")
    oscar(f"finetune {task} {FRESH} --train {train} --max-seq-length 8 --steps 250 --batch-size 16 --lr 5e-3")
    accuracy = oscar(f"evaluate {task} --model model --data {valid}")["accuracy"]
    assert accuracy > 0.8 * best  # 0.25 without the regions
    narrow = oscar(f"evaluate {task} --model model --data {valid} --device cpu --precision int8")
    assert narrow["accuracy"] == pytest.approx(accuracy, abs=0.03)

    oscar(f"predict {task} --model model --data {valid} --out answers.json")
    kind = int if task == "vqa" else str
    answers = [(kind(2 * i + n), answer(i)) for i in HELD_OUT for n, answer in enumerate((colour, shape))]
    pairs = zip(read("answers.json"), answers, strict=True)
    assert best * fmean(x == dict(zip(fields, y, strict=True)) for x, y in pairs) == pytest.approx(accuracy)
    found = Pipeline.load("model", "vqa").answer(["What colour?"] * 4, pictures(range(4)), top=2)
    assert [ranked[0][0] for ranked in found] == [colour(image) for image in range(4)]


def test_the_text_only_baseline_learns_what_the_question_tells(oscar):
    for path in [*Path().glob("*.pt"), *Path().glob("*.tsv")]:
        path.unlink()
    data = "--train gqa_bal_qla_train.json --max-seq-length 8 --max-img-seq-length 0 --no-tags"
    oscar(f"finetune gqa {FRESH} {data} --steps 40 --batch-size 16 --lr 5e-3")
    assert oscar("evaluate gqa --model model --data gqa_bal_qla_val.json") == {"accuracy": 0.25}


def test_nlvr2(oscar):
    data = "--train nlvr2_train.json --max-seq-length 7 --tags"
    oscar(f"finetune nlvr2 {FRESH} {data} --steps 200 --batch-size 16 --lr 3e-3")
    accuracy = oscar("evaluate nlvr2 --model model --data nlvr2_val.json")["accuracy"]
    assert accuracy > 0.85
    oscar("predict nlvr2 --model model --data nlvr2_val.json --out judged.csv")
    expected = [f"val-{image}-{label},{bool(label)}" for image in HELD_OUT for label in (0, 1)]
    pairs = zip(Path("judged.csv").read_text().splitlines(), expected, strict=True)
    assert fmean(x == y for x, y in pairs) == accuracy


@pytest.mark.slow
def test_retrieval(oscar):
    oscar(f"finetune retrieval {FRESH} --train train_captions.pt --max-seq-length 8 --steps 500 --lr 3e-3")
    data = "--model model --data val_captions.pt --image-keys val_img_keys.tsv"
    recalls = oscar(f"evaluate retrieval {data}")
    oscar(f"predict retrieval {data} --out ranked.json")
    for way in ("image_to_text", "text_to_image"):
        assert recalls[f"{way}_R@1"] > 0.7  # 1 in 16 by chance
        hits = [query["best"][0]["image_id"] == query["image_id"] for query in read("ranked.json")[way]]
        assert fmean(hits) == recalls[f"{way}_R@1"]


CAPTIONS = "--train train.yaml --max-seq-length 9 --max-seq-a-length 7 --max-gen-length 7"


def right_captions(oscar, model, flags=""):
    oscar(f"predict caption --model {model} --data val.yaml --out captions.json {flags}")
    return fmean(row["caption"] == caption(row["image_id"]) for row in read("captions.json"))


@pytest.mark.slow
def test_self_critical_training_ends_a_habit(oscar):
    right = Path("train_caption.json").read_text()
    habit = [(i, text) for i in SPLITS["train"] for text in [caption(i)] * 2 + [f"is{caption(i)[1:]}"] * 5]
    Path("train_caption.json").write_text(json.dumps([{"image_id": i, "caption": x} for i, x in habit]))
    oscar(f"finetune caption {FRESH} {CAPTIONS} --steps 300 --batch-size 16 --lr 5e-3")
    assert right_captions(oscar, "model") < 0.5
    Path("train_caption.json").write_text(right)
    oscar(
        "finetune caption --scst --model model --train train.yaml --out new --steps 40 --lr 1e-3 --dropout 0"
    )
    assert right_captions(oscar, "new") > 0.7


@pytest.mark.slow
def test_captioning_and_nocaps(oscar):
    oscar(f"finetune nocaps {FRESH} {CAPTIONS} --steps 300 --batch-size 16 --lr 5e-3")
    assert right_captions(oscar, "model") > 0.9  # 1 in 16 without the regions
    assert Pipeline.load("model", "caption").caption(pictures([7]))[0][0] == caption(7)

    oscar("predict nocaps --model model --data val.yaml --out named.tsv --batch-size 32 --max-gen-length 7")
    rows = {int(key): json.loads(value)[0] for key, value in TsvFile("named.tsv")}
    assert list(rows) == list(HELD_OUT)
    assert all("zebra" in row["caption"] and 0 < row["conf"] < 1 for row in rows.values())  # never trained on
    assert fmean(colour(i) in row["caption"] or shape(i) in row["caption"] for i, row in rows.items()) > 0.8

    if shutil.which("java"):
        scores = oscar("evaluate caption --model model --data val.yaml --metrics bleu cider rouge")
        assert min(scores["BLEU-3"], scores["ROUGE-L"], scores["CIDEr"] / 7.5) > 0.9
