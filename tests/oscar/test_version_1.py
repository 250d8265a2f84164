"""What the first release stored opens whole, and its runs resume."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from vitfast.cli import main
from vitfast.io import TsvFile
from vitfast.oscar._data.images import Images
from vitfast.vinvl import Captioner

RUN = "--steps 4 --batch-size 2 --lr 0.01 --device cpu --resume"
NOCAPS = f"oscar finetune nocaps --train features/train.yaml --dropout 0 {RUN}"
LENGTHS = "--max-seq-length 9 --max-img-seq-length 3 --max-seq-a-length 5 --max-gen-length 5"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "data/v1/vinvl-oscar", tmp_path / "v1"))
    for run in Path().glob("*/checkpoints"):
        run.with_name("logs").mkdir()


def vitfast(line):
    assert main(line.split()) == 0


@pytest.mark.parametrize(
    ("out", "flags"),
    [("captioner", f"--model start {LENGTHS}"), ("self-critical", "--model captioner --scst")],
)
def test_a_captioning_run_ends_as_it_would_have(out, flags):
    vitfast(f"{NOCAPS} {flags} --out {out}")
    found, expected = load_file(f"{out}/model.safetensors"), load_file(f"{out}-finished.safetensors")
    for key in (key for key in expected if "key.bias" not in key):  # whose gradient is all rounding
        torch.testing.assert_close(found[key], expected[key], atol=1e-3, rtol=0)


def test_a_detectors_run_resumes():
    vitfast("vinvl merge --base boxes.json photos 1 --min-instances 1 --out corpus")
    vitfast(f"vinvl train --data corpus --backbone none --settings settings.json --out detector {RUN}")
    assert [path.stem for path in sorted(Path("detector/checkpoints").iterdir())] == [
        "step-00000002",
        "step-00000004",
    ]


def test_an_extraction_goes_on_and_a_finished_one_is_known():
    for out in ("unfinished", "features"):
        vitfast(
            f"extract photos --detector detector --name train --captions captions.json "
            f"--nms-filter 1 --out {out}"
        )
    found, expected = (Images([Path(out, "train.feature.tsv")]) for out in ("unfinished", "features"))
    for key in "0123":
        torch.testing.assert_close(
            found.read(key).features, expected.read(key).features, atol=1e-3, rtol=1e-3
        )


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_with_no_record_of_its_detector_captions():
    vitfast("oscar predict caption --model captioner --data features/train.yaml --out out.tsv")
    (expected,) = json.loads(TsvFile("out.tsv")[0][1])
    found = Captioner("captioner", "detector")("photos/0.png")
    assert found == (expected["caption"], pytest.approx(expected["conf"], abs=1e-3))


def test_features_of_another_mode_than_oscars_checkpoints_take_are_named():
    Path("captioner/vitfast_task.json").unlink()
    line = f"oscar predict caption --model captioner --data features/train.yaml --out out.tsv {LENGTHS}"
    manifest = json.loads((path := Path("features/train.extract.json")).read_text())
    manifest["settings"]["MODEL"]["ROI_HEADS"]["NMS_FILTER"] = 2
    path.write_text(json.dumps(manifest))
    with pytest.warns(UserWarning, match="NMS_FILTER is 2, not 1"):
        vitfast(line)
