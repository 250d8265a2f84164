import json
import random
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.vit_bert.world import WORDS, bert, pretraining, tokenizer, vit
from vitfast.cli import main


@pytest.fixture(scope="module")
def pretrained(world, tmp_path_factory):
    out = tmp_path_factory.mktemp("pretrained")
    assert (
        main(pretraining(world, out, "--steps=80", "--lr=5e-3", "--alpha=0.1", "--text-batch-size=16")) == 0
    )
    return out


@pytest.fixture
def run(capsys):
    def run(command, model, *arguments):
        capsys.readouterr()
        common = [f"--model={model}", "--device=cpu"]
        assert main(["vit-bert", command, *common, *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_pretraining_learns_both_kinds_and_logs(world, pretrained, run):
    metrics = json.loads((pretrained / "metrics.json").read_text())
    assert metrics["image/accuracy"] == 1
    assert metrics["masked_tokens/accuracy"] > 0.6  # about 0.15 without reading the context
    held_out = "--data", world / "held-out", "--text", world / "held-out.txt"
    found = run("evaluate", pretrained, *held_out)  # at the length of pre-training
    assert found.pop("accuracy") == metrics.pop("image/accuracy")
    assert found == pytest.approx(metrics)
    log = EventAccumulator(str(pretrained / "logs")).Reload()
    assert log.Scalars("train/sparsity")[-1].value == 0.5
    layers = [log.Scalars(f"train/sparsity/layer_{index:02}")[-1].value for index in range(2)]
    assert layers[0] != layers[1]
    assert sum(layers) / 2 == pytest.approx(0.5, abs=0.01)  # the last norm is in no layer
    assert all(log.Scalars(f"train/{kind}_distillation_loss")[-1].value > 0 for kind in ("image", "text"))
    for name in ("image_loss", "text_loss"):
        assert log.Scalars(f"train/{name}")[-1].value < log.Scalars(f"train/{name}")[0].value
    assert log.Scalars("train/examples_per_second")[-1].value > 0


def test_fine_tuning_on_other_classes_at_another_size(world, pretrained, run, tmp_path):
    for split in ("train", "held-out"):
        for colour, name in (("red", "warm"), ("blue", "cold")):
            shutil.copytree(world / split / colour, tmp_path / split / name)
    data = ["--train", tmp_path / "train", "--eval", tmp_path / "held-out", "--image-size=16"]
    options = ["--out", tmp_path / "out", "--lr=3e-3", "--epochs=8", "--batch-size=8"]
    assert run("finetune", pretrained, *data, *options) == {"accuracy": 1}
    assert run("evaluate", tmp_path / "out", "--data", tmp_path / "held-out") == {"accuracy": 1}


@pytest.mark.parametrize(
    ("separator", "column", "labels", "metric"),
    [("\t", "label", ["no", "yes"], "matthews"), (",", "score", [0.5, 2], "pearson")],
)
def test_fine_tuning_on_pairs(pretrained, run, tmp_path, separator, column, labels, metric):
    """The label is in the second sentence, among words that say nothing."""
    draw, out = random.Random(0), tmp_path / "out"
    for name in ("train", "dev", "other"):
        rows = [["sentence1", "sentence2", column]]
        for good in (draw.randrange(2) for _ in range(96)):
            first, second = (draw.choices(["the", "sky", "is", "a"], k=draw.randint(1, 4)) for _ in range(2))
            second.insert(draw.randrange(len(second)), ["bad", "good"][good])
            rows.append([" ".join(first), " ".join(second), str(labels[good])])
        (tmp_path / name).write_text("\n".join(map(separator.join, rows)))
    data = ["--train", tmp_path / "train", "--eval", tmp_path / "dev", tmp_path / "other"]
    metrics = run("finetune", pretrained, *data, "--out", out, "--lr=3e-3", "--epochs=20")
    assert min(metrics[f"dev/{metric}"], metrics[f"other/{metric}"]) > 0.9
    frozen = run("evaluate", out, "--data", tmp_path / "dev")  # which sums in another order than training
    assert frozen[metric] == pytest.approx(metrics[f"dev/{metric}"], abs=1e-7)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_float32(world, tmp_path, device, dtype):
    losses, options = [], ["--interval=1", "--steps=6", f"--device={device}"]
    for name in ("float32", dtype):
        assert main(pretraining(world, tmp_path / name, f"--dtype={name}", *options)) == 0
        losses.append(json.loads((tmp_path / name / "metrics.json").read_text())["masked_tokens/loss"])
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


@pytest.mark.parametrize(
    ("option", "parts", "message"),
    [
        ("--image-teacher", lambda: [vit(["red", "green", "pink"])], "no class of its own for 'blue'"),
        ("--image-teacher", lambda: [vit().vit], "would leave classifier.bias"),
        ("--image-teacher", lambda: [bert()], "a vit model is needed"),
        ("--text-teacher", lambda: [bert()], "vocabulary has 50 tokens"),
        ("--text-teacher", lambda: [bert(vocab_size=len(WORDS)).bert], "would leave cls.predictions"),
        (
            "--text-teacher",
            lambda: [bert(vocab_size=len(WORDS)), tokenizer(WORDS[:5] + WORDS[:4:-1])],
            "vocabulary differs from the student's at 5",
        ),
        ("--bert", lambda: [bert()], "has no tokenizer"),
    ],
)
def test_unfit_models_are_refused_before_the_first_step(world, tmp_path, capsys, option, parts, message):
    for part in parts():
        part.save_pretrained(tmp_path / "model")
    capsys.readouterr()
    assert main(pretraining(world, tmp_path / "out", option, tmp_path / "model")) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_resumed_run_keeps_its_method(world, pretrained, capsys):
    assert main(pretraining(world, pretrained, "--resume", "--beta=0.3")) == 1
    assert "beta was 0.5, not 0.3" in capsys.readouterr().err


def test_evaluation_needs_a_trained_head(pretrained, tmp_path, capsys):
    (table := tmp_path / "dev.csv").write_text("text,label\na,1\n")
    assert main(["vit-bert", "evaluate", f"--model={pretrained}", f"--data={table}"]) == 1
    assert "no head named 'text'" in capsys.readouterr().err
