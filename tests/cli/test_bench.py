import json
from functools import partial

import pytest

from tests.support.twins import TINY
from vitfast import ops
from vitfast._bench import quick
from vitfast.cli import main


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(quick, "_SECONDS_PER_ROW", 0)
    monkeypatch.setattr(quick, "_FEWEST_ROUNDS", 1)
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
