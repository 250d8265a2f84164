import json

import pytest
import skimage
import transformers
from PIL import Image

from tests.support.twins import tiny_bert, tiny_vit, twins
from vitfast.cli import main
from vitfast.vit import ViTForImageClassification


@pytest.fixture
def model(tmp_path):
    twins(ViTForImageClassification, tiny_vit())[1].save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessorPil(size={"height": 12, "width": 12}).save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for name in ("chelsea", "coffee", "camera"):
        Image.fromarray(getattr(skimage.data, name)()).save(folder / f"{name}.bmp")
    return folder


def test_a_folder_gives_the_pipelines_answers(model, photos, capsys):
    assert main(["classify", str(photos), "--model", model, "--json", "--top", "2", "--batch-size", "2"]) == 0
    results = json.loads(capsys.readouterr().out)
    processor = transformers.ViTImageProcessorPil.from_pretrained(model)
    pipeline = transformers.pipeline("image-classification", model, image_processor=processor, device="cpu")
    assert [result["image"] for result in results] == sorted(map(str, photos.iterdir()))
    for result in results:
        expected = pipeline(result["image"], top_k=2)
        assert result["labels"] == [x | {"score": pytest.approx(x["score"], abs=1e-5)} for x in expected]


def test_an_unreadable_picture_does_not_stop_the_rest(model, photos, capsys):
    (photos / "broken\n\x1b[2J.jpg").write_text("text")
    assert main(["classify", str(photos), "--model", model, "--top", "1"]) == 1
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 6
    assert r"broken\n\x1b[2J.jpg: not a readable picture" in err


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: transformers.ViTModel(tiny_vit()), "would leave classifier.bias, classifier.weight random"),
        (lambda: transformers.BertModel(tiny_bert()), "a bert model, but an encoder of pictures is needed"),
    ],
)
def test_another_kind_of_checkpoint_is_refused(other, message, model, photos, capsys):
    other().save_pretrained(model)
    assert main(["classify", str(photos), "--model", model]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "preprocessor_config.json"])
def test_a_damaged_checkpoint_ends_in_one_line(file, model, photos, tmp_path, capsys):
    (tmp_path / "model" / file).write_text("{")
    assert main(["classify", str(photos), "--model", model]) == 1
    assert model in capsys.readouterr().err.splitlines()[-1]


def test_a_missing_path(capsys):
    assert main(["classify", "absent.jpg"]) == 1
    assert capsys.readouterr().err == "vitfast: absent.jpg: no such file or folder\n"


@pytest.mark.hub
def test_the_default_model_sees_a_cat(photos, capsys):
    assert main(["classify", str(photos / "chelsea.bmp"), "--top", "1"]) == 0
    assert "cat" in capsys.readouterr().out.splitlines()[1]


def test_a_missing_model_folder(photos, capsys):
    assert main(["classify", str(photos), "--model", "./absent"]) == 1
    assert capsys.readouterr().err == "vitfast: ./absent: no such folder\n"
