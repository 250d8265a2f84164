import importlib.util
import json
from functools import partial

import pytest
import torch
import transformers
from onnx.reference import ReferenceEvaluator

import vitfast
from tests.support.families import FAMILIES, build
from tests.support.twins import TINY
from tests.vit_bert.world import WORDS, make_world, tokenizer
from vitfast import ops
from vitfast._bench import measure, own_model, peers, quick
from vitfast._bench.agreement import Agreement
from vitfast._bench.loading import Answers
from vitfast.cli import main


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(quick, "_SECONDS_PER_ROW", 0)
    monkeypatch.setattr(own_model, "_SECONDS", 0)
    monkeypatch.setattr(own_model, "peers_of", lambda *_: {})  # an export takes seconds
    monkeypatch.setattr(measure, "_FEWEST_ROUNDS", 1)
    for model in (quick.ViTForImageClassification, quick.BertForSequenceClassification):
        monkeypatch.setattr(model, "config_class", partial(model.config_class, **TINY))


def test_every_row_is_reported(capsys):
    assert main(["bench", "--batch-size", "1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert len({row["work"] for row in rows}) == len(quick.ROWS)
    assert all(row["ratio"] == row["peer_ms"] / row["vitfast_ms"] for row in rows)


def test_a_wrong_answer_is_not_timed(capsys, monkeypatch):
    monkeypatch.setattr(ops, "patch_embed", lambda *inputs: 2 * quick.conv_cat_add(*inputs))
    with pytest.raises(AssertionError, match="not close"):
        main(["bench", "--batch-size", "1"])
    out = capsys.readouterr().out
    assert "Attention, 197 tokens" in out
    assert "Patch embedding" not in out


@pytest.mark.parametrize("family", ["roberta", "dinov2"])
def test_own_model(family, tmp_path, capsys):
    build(family).save_pretrained(tmp_path)
    assert main(["bench", "--model", str(tmp_path), "--device=cpu", "--json"]) == 0
    differences = {row["way"]: row["largest_difference"] for row in json.loads(capsys.readouterr().out)}
    assert max(differences["fused"], differences["frozen"]) < 1e-4 < differences["frozen, int8"] < 1
    assert main(["bench", "--model", str(tmp_path), "--device=cpu"]) == 0
    assert "native" in capsys.readouterr().out
    assert main(["bench", "--model", str(tmp_path), "--device=cpu", "--length=41"]) == 1
    assert "--length" in capsys.readouterr().err


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_raced_and_explained(family, tmp_path, capsys):
    build(family).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--device=cpu"]) == 0
    assert "one native call" in capsys.readouterr().out
    assert main(["bench", "--model", str(tmp_path), "--device=cpu", "--json"]) == 0
    differences = {row["way"]: row["largest_difference"] for row in json.loads(capsys.readouterr().out)}
    assert differences["frozen"] < 1e-4 < differences["frozen, int8"]


@pytest.mark.parametrize(
    ("family", "head", "changes", "data", "figure"),
    [
        ("bert", "Model", {}, "texts.txt", "same_neighbours"),
        ("bert", "ForMaskedLM", {}, "texts.csv", "same_top_label"),
        ("distilbert", "ForSequenceClassification", {}, "texts.csv", "same_top_label"),
        ("bert", "ForSequenceClassification", {"num_labels": 1}, "texts.txt", "same_ten_best"),
        ("vit", "ForImageClassification", {}, "held-out", "same_top_label"),
        ("dinov2", "Model", {}, "held-out", "same_neighbours"),
        ("clip", "Model", {}, "held-out", "same_neighbours"),
    ],
)
def test_own_data(family, head, changes, data, figure, tmp_path, capsys):
    texts = "\n".join(" ".join(WORDS[5 + start : 6 + start + start % 5]) for start in range(16))
    (make_world(tmp_path) / "texts.txt").write_text(texts)
    (tmp_path / "texts.csv").write_text(f"text\n{texts}")
    processor = transformers.ViTImageProcessorPil(size={"height": 12, "width": 12})
    for part in (build(family, head, **changes), tokenizer(), processor):
        part.save_pretrained(tmp_path / "model")
    command = [
        "bench",
        f"--model={tmp_path / 'model'}",
        f"--data={tmp_path / data}",
        "--rows=14",
        "--device=cpu",
    ]
    assert main([*command, "--json"]) == 0
    rows = {row["way"]: row for row in json.loads(capsys.readouterr().out)}
    assert rows["frozen"][figure] == 1
    assert rows["frozen"]["largest_difference"] < 1e-4 < rows["frozen, int8"]["largest_difference"]
    assert main(command) == 0
    assert f"{head}, on 14 inputs" in capsys.readouterr().out


def test_agreement_counts_labels_and_neighbours():
    labels = Agreement("top_label")
    labels.add(torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[2.0, 0], [1, 0]]))
    labels.add(torch.ones(2, 2), torch.ones(2, 2))
    assert labels.figures() == {"largest_difference": 1, "least_cosine": 0, "same_top_label": 0.75}

    # On an arc of 12, each point's neighbours are all but the far end. One end moves to the other.
    angles = torch.arange(12.0) / 10
    moved = angles.index_fill(0, torch.tensor(0), 1.2)
    neighbours = Agreement("neighbours")
    neighbours.add(*(torch.stack([x.cos(), x.sin()], dim=1) for x in (moved, angles)))
    assert neighbours.figures()["same_neighbours"] == pytest.approx(
        1 - 11 / 120
    )  # only the middle keeps its own


@pytest.mark.parametrize(("pooling", "rows"), [("mean", [1, 2]), ("cls", [1]), ("lasttoken", [2])])
def test_an_embedding_is_pooled_from_real_tokens(pooling, rows):
    inputs = {"input_ids": torch.tensor([[0, 5, 6, 0]]), "attention_mask": torch.tensor([[0, 1, 1, 0]])}
    expected = (model := build("bert"))(**inputs).last_hidden_state[:, rows].mean(dim=1)
    torch.testing.assert_close(Answers(model, pooling)(inputs), expected)


@pytest.mark.slow
def test_peers_give_the_answers_at_other_shapes():
    for module in ("onnxruntime", "openvino"):
        if not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")
    first, other = (
        {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape).long().tril(3)}
        for shape in ((1, 5), (3, 9))
    )
    ways = peers.peers_of(model := Answers(build("bert"), "mean").eval(), first)
    assert list(ways) == list(peers._PEERS)
    for name, way in ways.items():
        torch.testing.assert_close(way(other), model(other), atol=0.1 if "int8" in name else 1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::vitfast.FallbackWarning")
def test_a_fused_model_exports_to_onnx_for_any_shape(tmp_path):
    first, other = (
        {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape).long().tril(3)}
        for shape in ((1, 5), (3, 9))
    )
    expected = (model := Answers(build("bert"), "mean").eval())(other)
    peers._export(vitfast.fuse(model), first, tmp_path / "model.onnx")
    exported = ReferenceEvaluator(str(tmp_path / "model.onnx"))
    (found,) = exported.run(None, {name: values.numpy() for name, values in other.items()})
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)


def test_a_peer_that_fails_is_named(monkeypatch, capsys):
    monkeypatch.setattr(peers, "_export", lambda model, batch, path: path.touch())
    monkeypatch.setattr(peers, "_PEERS", {"absent": ("absent", None), "broken": ("json", lambda path: 1 / 0)})
    assert peers.peers_of(None, {}) == {}
    assert capsys.readouterr().err == "vitfast: left out: broken. division by zero\n"


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}])
def test_explain_prints_the_frozen_models_route(options, tmp_path, capsys):
    (model := build("distilbert", "ForSequenceClassification")).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--device=cpu", *(f"--{k}={v}" for k, v in options.items())]) == 0
    assert capsys.readouterr().out == vitfast.explain(vitfast.freeze(model, **options)) + "\n"
