"""Runs that the first release began, and saved after two of their four steps, end as they did there."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from vitfast.cli import main

STORED = Path(__file__).parents[1] / "data/v1/vit-bert"
RUN = "--steps 4 --batch-size 2 --lr 0.01 --device cpu --resume"
COMMANDS = {
    "pretrained": "pretrain --images pictures --text text.txt --bert bert --image-teacher vit "
    "--text-teacher bert --image-size 4 --patch-size 2 --max-length 8 --beta 0.4 --interval 1",
    "tuned": "finetune --model pretrained --train pairs.tsv",
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))


@pytest.mark.filterwarnings("ignore:the mask reaches beta")
@pytest.mark.parametrize("out", COMMANDS)
def test_a_run_resumes(out):
    Path(out, "model.safetensors").unlink()
    assert main(f"vit-bert {COMMANDS[out]} {RUN} --out {out}".split()) == 0
    found, expected = (load_file(folder / "model.safetensors") for folder in (Path(out), STORED / out))
    for key in (key for key in expected if "key.bias" not in key):  # whose gradient is all rounding
        torch.testing.assert_close(found[key], expected[key], atol=1e-3, rtol=0, msg=key)


def test_a_model_with_no_record_of_its_training_predicts():
    assert (
        main(
            [
                "vit-bert",
                "predict",
                "--model",
                "tuned",
                "--data",
                "pairs.tsv",
                "--out",
                "p.tsv",
                "--device",
                "cpu",
            ]
        )
        == 0
    )
    assert {line.split("\t")[1] for line in Path("p.tsv").read_text().splitlines()[1:]} <= {
        "entailment",
        "not entailment",
    }
