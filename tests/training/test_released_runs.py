"""Runs that 1267b79 began, and saved after two of their four steps, end as they did there."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from vitfast.cli import main

DATA = Path(__file__).parents[1] / "data"
COMMANDS = {line.split()[-1]: line for line in (DATA / "1267b79/runs/commands.txt").read_text().splitlines()}


@pytest.mark.parametrize("out", COMMANDS)
def test_a_run_resumes(out, tmp_path, monkeypatch):
    unused = shutil.ignore_patterns("detector", "captioner", "pretrained")
    for inputs in ("vit-bert", "vinvl-oscar"):
        shutil.copytree(DATA / "v1" / inputs, tmp_path, ignore=unused, dirs_exist_ok=True)
    monkeypatch.chdir(shutil.copytree(DATA / "1267b79/runs", tmp_path, dirs_exist_ok=True))
    merge = "vinvl merge --base boxes.json photos 1 --min-instances 1 --out corpus"
    assert main(merge.split()) == 0
    line = f"{COMMANDS[out]} --batch-size 2 --device cpu --resume".split()
    assert main([*line, "--steps=4"]) == 0
    found, expected = load_file(f"{out}/model.safetensors"), load_file(f"{out}-finished.safetensors")
    for key in (key for key in expected if "key.bias" not in key):  # whose gradient is all rounding
        torch.testing.assert_close(
            found[key], expected[key], atol=1e-5 if out == "detector" else 1e-3, rtol=0
        )
    assert main([*line, "--steps=5"]) == 0  # from a checkpoint of today's, with the same defaults
