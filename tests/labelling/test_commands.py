"""`vitfast vit`, `vitfast bert`, and the `predict` that they share with `vit-bert`."""

import json
import random
import shutil

import pytest
import torch
import transformers
from PIL import Image

from tests.support.targets import NATIVE_DEVICES
from tests.vit_bert.world import COLOURS, WORDS, pretraining, student, tokenizer, vit
from vitfast.cli import main
from vitfast.vit._rollout import rollout

FAST = "--lr=5e-3", "--batch-size=12"


def predictions(path):
    header, *rows = (line.split("\t") for line in path.read_text().splitlines())
    assert header[:2] == ["index", "prediction"]
    assert [row[0] for row in rows] == list(map(str, range(len(rows))))
    return [row[1] for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("device", NATIVE_DEVICES)
def test_a_vit_learns_patches_then_classes_and_teaches(world, run, tmp_path, device):
    data = "--train", world / "train", "--eval", world / "held-out", *FAST
    start = "vit", "pretrain", "--model", world / "vit", "--from-scratch", *data
    before = run(*start, "--out", tmp_path / "short", "--steps=1", device=device)
    assert (
        run(*start, "--out", tmp_path / "patches", "--steps=60", device=device)["loss"] < 0.7 * before["loss"]
    )
    transformers.ViTForMaskedImageModeling.from_pretrained(tmp_path / "patches")

    tuned, options = tmp_path / "classes", ("--model", tmp_path / "patches", "--image-size=16", "--steps=40")
    assert run("vit", "finetune", *options, *data, "--out", tuned, device=device) == {"accuracy": 1}
    assert "3 classes: 'blue', 'green', 'red'" in run.err
    held_out = "--model", tuned, "--data", world / "held-out"
    assert run("vit", "evaluate", *held_out, "--precision=bfloat16", device=device) == {"accuracy": 1}
    run("vit", "predict", *held_out, "--out", tmp_path / "p.tsv", device=device)
    assert predictions(tmp_path / "p.tsv") == [colour for colour in COLOURS for _ in range(7)]
    pipeline = transformers.pipeline("image-classification", str(tuned), device="cpu")
    assert pipeline(str(world / "held-out/red/0.png"))[0]["label"] == "red"
    assert main(pretraining(world, tmp_path / "taught", f"--image-teacher={tuned}", "--steps=10")) == 0


@pytest.mark.parametrize("device", NATIVE_DEVICES)
@pytest.mark.parametrize("family", ["bert", "vit-bert"])
def test_predictions_remember_the_training_and_spell_as_it_did(world, run, tmp_path, family, device):
    model, head = world / "bert", ()
    if family == "vit-bert":
        model, head = tmp_path / "start", ("--head=mood",)
        for part in (student(), tokenizer()):
            part.save_pretrained(model)
    choose, labels = random.Random(0).choice, {"good": "Not_Bad", "bad": "=bad"}
    texts = [f"{choose(list(labels))} {choose(WORDS[5:8])} {'good bad ' * 30}" for _ in range(48)]
    wanted = [labels[text.split()[0]] for text in texts]
    rows = "".join(f"{text},{label}\n" for text, label in zip(texts, wanted, strict=True))
    (tmp_path / "train.csv").write_text("review,mood\n" + rows)
    (tmp_path / "test.csv").write_text("id,review\n" + "".join(f"7,{text}\n" for text in texts))
    options = "--train", tmp_path / "train.csv", "--columns", "review", "mood", "--max-length=4", *head, *FAST
    run(
        family, "finetune", "--model", model, *options, "--steps=40", "--out", tmp_path / "out", device=device
    )

    tuned = "--model", tmp_path / "out"
    assert run(family, "evaluate", *tuned, "--data", tmp_path / "train.csv", device=device)["accuracy"] == 1
    run(
        family, "predict", *tuned, "--data", tmp_path / "test.csv", "--out", tmp_path / "p.tsv", device=device
    )
    assert predictions(tmp_path / "p.tsv") == [label.replace("=", "'=") for label in wanted]


def test_a_bert_learns_scores(world, run, tmp_path):
    table = tmp_path / "scores.tsv"
    table.write_text("sentence1\tsentence2\tscore\n" + "good\tcats\t1\nbad\tcats\t-1\n" * 12)
    options = "--model", world / "bert", "--train", table, "--eval", table, "--max-length=8", *FAST
    assert run("bert", "finetune", *options, "--steps=30", "--out", tmp_path / "out")["mse"] < 0.1
    assert "Regression of 24 examples" in run.err
    run("bert", "predict", "--model", tmp_path / "out", "--data", table, "--out", tmp_path / "p.tsv")
    assert list(map(float, predictions(tmp_path / "p.tsv"))) == pytest.approx([1, -1] * 12, abs=0.4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bert evaluate --model bert --data train.txt", "leave bert.pooler"),
        ("bert finetune --model bert --train train --out {out}", "needs a table"),
        ("bert finetune --model vit --train train.txt --out {out}", "one that classifies text is needed"),
        ("vit finetune --model vit --train train --image-size 13 --out {out}", "multiple of the patch size"),
        ("vit pretrain --model vit --train train --image-size 8192 --out {out}", "patches"),
        ("vit evaluate --model vit --data train.txt", "needs a folder of pictures"),
        ("bert predict --model bert --data train.txt --out train.txt", "is an input of this command"),
    ],
)
def test_mistakes_are_named_before_the_work(world, tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(world)
    assert main(line.format(out=tmp_path / "out").split()) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", ["the image teacher", "the text", "the vocabulary", "the data"])
def test_a_run_resumes_only_with_its_own_teacher_and_data(world, tmp_path, capsys, change):
    world = shutil.copytree(world, tmp_path / "world")
    assert main(command := pretraining(world, tmp_path / "out", "--save-every=6")) == 0
    if change == "the image teacher":
        vit(COLOURS[::-1]).save_pretrained(world / "vit")
    elif change == "the text":
        (world / "train.txt").write_text((world / "train.txt").read_text().replace("cats", "dogs"))
    elif change == "the vocabulary":
        tokenizer([*WORDS[:5], *WORDS[:4:-1]]).save_pretrained(world / "bert")
    else:
        Image.new("RGB", (5, 5)).save(world / "train/red/0.png")
    assert main([*command, "--resume"]) == 1
    assert f"{change} has changed" in capsys.readouterr().err


def test_a_token_in_a_config_is_not_written_again(world, run, tmp_path):
    path = shutil.copytree(world / "vit", tmp_path / "vit") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"token": "hf_secret"}))
    run("vit", "finetune", "--model", path.parent, "--train", world / "train", "--steps=1", "--out", tmp_path)
    assert "hf_secret" not in (tmp_path / "config.json").read_text()


def test_rollout_multiplies_the_layers_with_their_residuals():
    attentions = [torch.randn(2, 3, 5, 5).softmax(-1) for _ in range(3)]
    first, second, third = ((weights.mean(1) + torch.eye(5)) / 2 for weights in attentions)
    torch.testing.assert_close(rollout(attentions), (third @ second @ first)[:, 0, 1:])


def test_each_picture_is_drawn_under_a_name_of_its_own(world, run, tmp_path):
    for part in (vit(), transformers.ViTImageProcessorPil(size={"height": 12, "width": 12})):
        part.save_pretrained(tmp_path / "vit")
    pictures = [world / "train" / colour / "0.png" for colour in COLOURS]
    results = run("classify", *pictures, "--model", tmp_path / "vit", "--draw", tmp_path / "drawn", "--json")
    assert len(list((tmp_path / "drawn").iterdir())) == 3
    for result in results:
        drawing, picture = Image.open(result["drawing"]), Image.open(result["image"])
        assert drawing.size == picture.size
        assert drawing.tobytes() != picture.tobytes()

    (own := tmp_path / "drawn/0.rollout.png").write_text("the user's")
    again = run("classify", *pictures, "--model", tmp_path / "vit", "--draw", tmp_path / "drawn", "--json")
    assert own.read_text() == "the user's"
    assert [result["drawing"][-5:] for result in again] == ["4.png", "2.png", "3.png"]
