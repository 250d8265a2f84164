import json
from functools import partial

import pytest

from tests.support.families import build
from tests.support.twins import TINY
from vitfast import ops
from vitfast._bench import measure, own_model, quick
from vitfast.cli import main


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(quick, "_SECONDS_PER_ROW", 0)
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


@pytest.mark.parametrize("family", ["roberta", "dinov2", "clip"])
def test_own_model(family, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(own_model, "_SECONDS", 0)
    build(family).save_pretrained(tmp_path)
    assert main(["bench", "--model", str(tmp_path), "--device=cpu", "--json"]) == 0
    differences = {row["way"]: row["largest_difference"] for row in json.loads(capsys.readouterr().out)}
    assert max(differences["fused"], differences["frozen"]) < 1e-4 < differences["frozen, int8"] < 1
    assert main(["bench", "--model", str(tmp_path), "--device=cpu"]) == 0
    assert "one native call" in capsys.readouterr().out
    assert main(["bench", "--model", str(tmp_path), "--device=cpu", "--length=41"]) == 1
    assert "--length" in capsys.readouterr().err
