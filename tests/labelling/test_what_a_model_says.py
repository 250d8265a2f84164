"""A model's own classes, task and columns count, and each row of input has its row of output."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support.families import build
from tests.vit_bert.world import student, tokenizer, vit

STILL = "--steps=1", "--batch-size=2", "--lr=0"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(model, name="model"):
    for part in (model, tokenizer()):
        part.save_pretrained(name)
    return model


def classifier(*labels, head="ForSequenceClassification", **changes):
    return save(build("bert", head, id2label=dict(enumerate(labels)), **changes))


def table(*rows, name="t.csv"):
    with open(name, "w") as file:
        file.write("\n".join(rows))
    return name


@pytest.mark.parametrize(
    ("own", "labels", "listed", "classes", "rows"),
    [
        ("spam ham", "ham spam", "", "spam ham", [0, 1]),
        ("NEGATIVE POSITIVE", "positive negative", "", "negative positive", [0, 1]),
        ("LABEL_0 LABEL_1", "1 0", "", "0 1", [0, 1]),
        ("c a b", "a b c", "b c a", "b c a", [2, 0, 1]),
    ],
)
@pytest.mark.parametrize("family", ["bert", "vit-bert"])
def test_a_head_with_the_same_classes_is_kept(run, tmp_path, family, own, labels, listed, classes, rows):
    model = classifier(*own.split())
    if family == "vit-bert":
        (model := student()).add_head("text", own.split())
        save(model)
    data = table("text,label", *(f"cats,{label}" for label in labels.split()))
    options = ["--classes", *listed.split()] * bool(listed)
    run(family, "finetune", "--model=model", "--train", data, "--out=out", *STILL, *options)
    assert "The head is kept" in run.err

    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (
        config["heads"]["text"] if family == "vit-bert" else [*config["id2label"].values()]
    ) == classes.split()
    before, after = load_file("model/model.safetensors"), load_file("out/model.safetensors")
    key = max(key for key in before if key.startswith(("classifier.", "heads.text.")))
    assert torch.equal(after[key], before[key][rows])


def test_a_taggers_head_is_not_a_classifiers(run):
    model = classifier("a", "b", head="ForTokenClassification")
    model.bert.pooler = build("bert").pooler
    save(model)
    data = table("text,label", "cats,a", "dogs,b")
    run("bert", "evaluate", "--model=model", "--data", data, status=1)
    assert "is a BertForTokenClassification, not a BertForSequenceClassification" in run.err
    run("bert", "finetune", "--model=model", "--train", data, "--out=out", *STILL)
    assert "The head is new" in run.err


def test_a_model_of_several_labels_a_row_is_refused(run):
    classifier("a", "b", problem_type="multi_label_classification")
    run("bert", "predict", "--model=model", "--data", table("text", "cats"), "--out=p.tsv", status=1)
    assert "multi_label_classification" in run.err


@pytest.mark.parametrize("action", [["evaluate"], ["predict", "--out=p.tsv"]])
def test_a_model_of_pairs_is_not_given_single_texts(run, action):
    classifier("a", "b")
    rows = "cats,purr,a", "dogs,bark,b"
    columns = "--columns", "query", "text", "label"
    run(
        "bert",
        "finetune",
        "--model=model",
        "--train",
        table("query,text,label", *rows),
        *columns,
        "--out=out",
        *STILL,
    )
    run("bert", *action, "--model=out", "--data", table("search,text,label", *rows), status=1)
    assert "trained on pairs (query, text), but this table gives single texts (text)" in run.err
    run("bert", *action, "--model=out", "--data", table("premise,hypothesis,label", *rows))


@pytest.mark.parametrize(
    ("columns", "kind"),
    [("review label", "single texts (review)"), ("title review", "pairs (title, review)")],
)
def test_a_label_is_not_read_as_the_second_text(run, columns, kind):
    classifier("a", "b")
    data = table("title,review,label", "cats,purr,a")
    run("bert", "predict", "--model=model", "--data", data, "--columns", *columns.split(), "--out=p.tsv")
    assert f"reading {kind}" in run.err


def test_predictions_replace_no_file_of_the_model(run):
    classifier("a", "b")
    data = table("text", "cats")
    run("bert", "predict", "--model=model", "--data", data, "--out=model/config.json", status=1)
    assert "is an input of this command" in run.err


def test_logits_that_are_not_finite_are_no_class(run, tmp_path, world):
    model = classifier("a", "b")
    model.bert.embeddings.word_embeddings.weight.data[tokenizer().vocab["dogs"]] = torch.nan
    save(model)
    (tmp_path / "p.tsv").write_text("earlier")
    data = table("text,label", "cats,a", "dogs,b")
    for action in (["evaluate"], ["predict", "--out=p.tsv"]):
        run("bert", *action, "--model=model", "--data", data, status=1)
        assert "t.csv, line 3: the model's output is not finite" in run.err
    assert (tmp_path / "p.tsv").read_text() == "earlier"


def test_predictions_keep_the_tables_index_and_its_empty_texts(run, tmp_path):
    classifier("007", "-1")
    (tmp_path / "link.csv").symlink_to("real")
    data = table("index\ttext", "a7\tcats", "003\t", '9\t"two', 'lines"', name="t.tsv")
    run("bert", "predict", "--model=model", "--data", data, "--out=link.csv", "--scores")
    header, *rows = (line.split(",") for line in (tmp_path / "real").read_text().splitlines())
    assert header == ["index", "prediction", "p(007)", "p(-1)"]
    assert [row[0] for row in rows] == ["a7", "003", "9"]
    assert [row[1] for row in rows] == ["007" if float(row[2]) > 0.5 else "-1" for row in rows]


def test_the_white_of_training_is_asked_for_and_remembered(run, tmp_path):
    vit(["dark", "light"]).save_pretrained("model")
    for name, value in ("dark/a.png", 5000), ("light/a.png", 3000):
        (path := tmp_path / "scans" / name).parent.mkdir(parents=True)
        Image.fromarray(np.full((4, 4), value, np.uint16)).save(path)
    run("vit", "finetune", "--model=model", "--train=scans", "--out=refused", *STILL, status=1)
    assert "light/a.png: its 16 bits hold only 12 or fewer" in run.err
    run("vit", "finetune", "--model=model", "--train=scans", "--out=out", "--white=8191", *STILL)
    assert "accuracy" in run("vit", "evaluate", "--model=out", "--data=scans")
