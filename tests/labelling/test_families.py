"""`vitfast bert` and `vit` on each family: they predict what transformers makes of the saved folder."""

import csv

import pytest
import torch
import transformers
from PIL import Image

from tests.support.families import FAMILIES, TEXT_FAMILIES, build
from tests.vit_bert.world import SENTENCES, tokenizer
from vitfast.vit import _pooled

STEP = "--steps=1", "--batch-size=2", "--lr=0.01"
CROP = {"size": {"shortest_edge": 15}, "do_center_crop": True, "crop_size": {"height": 12, "width": 12}}


def probabilities(path, classes):
    with path.open() as file:
        return torch.tensor([[float(row[f"p({name})"]) for name in classes] for row in csv.DictReader(file)])


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_text(family, run, tmp_path):
    (model := build(family, pad_token_id=0)).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    texts, table, out = [*SENTENCES, "cats", "dogs " * 600], tmp_path / "t.csv", tmp_path / "out"
    table.write_text("text,label\n" + "".join(f"{text},{'xyz'[i % 3]}\n" for i, text in enumerate(texts)))
    with pytest.warns(UserWarning, match="1 of 7 rows are cut to") as said:
        run("bert", "finetune", "--model", tmp_path / "base", "--train", table, "--out", out, *STEP)
    length = int(str(said.pop(UserWarning).message).split()[-2])
    assert model.config.max_position_embeddings - length in (0, 1, 2)

    with pytest.warns(UserWarning, match="are cut"):
        run("bert", "predict", "--model", out, "--data", table, "--scores", "--out", tmp_path / "p.csv")
    batch = tokenizer()(
        texts,
        padding=True,
        truncation=True,
        max_length=length,
        return_token_type_ids=False,
        return_tensors="pt",
    )
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(out)(**batch).logits.softmax(1)
    torch.testing.assert_close(probabilities(tmp_path / "p.csv", "xyz"), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("side", [12, 16])
@pytest.mark.parametrize("family", ["vit", "deit", "dinov2", "dinov2 with registers", "clip", "siglip"])
def test_pictures(family, side, world, run, tmp_path):
    for part in (build(family), transformers.BitImageProcessorPil(**CROP)):
        part.save_pretrained(tmp_path / "base")
    data, out = world / "held-out", tmp_path / "out"
    resize = [f"--image-size={side}"] * (side != 12)
    run("vit", "finetune", "--model", tmp_path / "base", "--train", data, "--out", out, *STEP, *resize)
    run("vit", "predict", "--model", out, "--data", data, "--scores", "--out", tmp_path / "p.csv")

    with (tmp_path / "p.csv").open() as file:
        pictures = [Image.open(data / row["file"]) for row in csv.DictReader(file)]
    processor = transformers.AutoImageProcessor.from_pretrained(out, backend="pil")
    assert (processor.size.shortest_edge, processor.crop_size.width) == (side * 15 // 12, side)
    model = transformers.AutoModelForImageClassification.from_pretrained(out)
    expected = model(**processor(pictures, return_tensors="pt")).logits.softmax(1)
    torch.testing.assert_close(
        probabilities(tmp_path / "p.csv", ["blue", "green", "red"]), expected, atol=1e-5, rtol=0
    )


def test_an_encoder_that_transformers_has_no_classifier_for(world, run, tmp_path):
    base = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**FAMILIES["vit"][1]))
    assert _pooled.classifier_kind("", base.config) is _pooled.PooledClassifier
    for part in (base, transformers.BitImageProcessorPil(**CROP)):
        part.save_pretrained(tmp_path / "base")
    data, out = world / "held-out", tmp_path / "out"
    run("vit", "evaluate", "--model", tmp_path / "base", "--data", data, status=1)
    assert "would leave classifier.bias, classifier.weight random" in run.err
    options = "--train", data, "--out", out, "--steps=15", "--batch-size=6", "--lr=5e-3"
    run("vit", "finetune", "--model", tmp_path / "base", *options)
    assert run("vit", "evaluate", "--model", out, "--data", data) == {"accuracy": 1}
    assert run("classify", data / "red/0.png", "--model", out, "--json")[0]["labels"][0]["label"] == "red"
    assert not any(transformers.AutoModel.from_pretrained(out, output_loading_info=True)[1].values())


@pytest.mark.parametrize("family", ["dinov3", "siglip2"])
def test_pictures_with_no_table_of_one_size(family, world, run, tmp_path):
    processor = transformers.BitImageProcessorPil(**CROP)
    if family == "siglip2":
        processor = transformers.Siglip2ImageProcessorPil(patch_size=4, max_num_patches=9)
    for part in (build(family), processor):
        part.save_pretrained(tmp_path / "base")
    data, out = world / "held-out", tmp_path / "out"
    options = "--train", data, "--out", out, "--steps=20", "--batch-size=6", "--lr=5e-3"
    run("vit", "finetune", "--model", tmp_path / "base", *options)
    assert run("vit", "evaluate", "--model", out, "--data", data) == {"accuracy": 1}
    assert run("classify", data / "red/0.png", "--model", out, "--json")[0]["labels"][0]["label"] == "red"


def test_a_timm_model(world, run, tmp_path):
    sizes = {"depth": 1, "embed_dim": 32, "num_heads": 2, "img_size": 12, "patch_size": 4}
    preparation = {
        "input_size": [3, 12, 12],
        "mean": [0.4] * 3,
        "std": [0.3] * 3,
        "crop_pct": 0.8,
        "interpolation": "bicubic",
    }
    config = transformers.TimmWrapperConfig(
        architecture="vit_tiny_patch16_224", model_args=sizes, pretrained_cfg=preparation
    )
    transformers.TimmWrapperForImageClassification(config).save_pretrained(tmp_path / "base")
    data, out = world / "held-out", tmp_path / "out"
    run("vit", "finetune", "--model", tmp_path / "base", "--train", data, "--out", out, *STEP)
    found = run("classify", data / "red/0.png", "--model", out, "--json")[0]["labels"]
    expected = transformers.pipeline("image-classification", str(out), device="cpu")(str(data / "red/0.png"))
    assert found == [x | {"score": pytest.approx(x["score"], abs=1e-5)} for x in expected]
    assert sorted(x["label"] for x in found) == ["blue", "green", "red"]
