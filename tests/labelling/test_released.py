"""What 1267b79 fine-tuned still predicts, and its runs end as they did there."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

STORED = Path(__file__).parents[1] / "data/1267b79/labelling"
COMMANDS = {
    "words": "bert finetune --model bert --train words.csv --columns review topic --max-length 8",
    "codes": "bert finetune --model bert --train codes.csv --max-length 8",
    "shades": "vit finetune --model vit --train pictures",
}

pytestmark = [pytest.mark.parametrize("out", COMMANDS), pytest.mark.filterwarnings("ignore:.*is taken for")]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def test_a_run_resumes(run, out):
    Path(out, "model.safetensors").unlink()
    run(*f"{COMMANDS[out]} --out {out} --steps 4 --batch-size 2 --lr 0.01 --resume".split())
    found, expected = (load_file(folder / "model.safetensors") for folder in (Path(out), STORED / out))
    for key in (key for key in expected if "key.bias" not in key):  # whose gradient is all rounding
        torch.testing.assert_close(found[key], expected[key], atol=1e-3, rtol=0, msg=key)


def test_a_model_predicts_and_is_scored(run, out):
    family, *_, data = COMMANDS[out].split()[:6]
    run(family, "predict", "--model", out, "--data", data, "--out", "found.tsv")
    found, expected = (
        [line.split("\t")[:2] for line in Path(name).read_text().splitlines()]
        for name in ("found.tsv", f"{out}.tsv")
    )
    assert found == expected
    assert run(family, "evaluate", "--model", out, "--data", data)["accuracy"] == (
        1 if out == "shades" else 0.5
    )
