"""`caption`, `ask` and `match` give what `extract` followed by `vitfast oscar predict` gives."""

import itertools
import json
import pickle
import re
import shutil

import numpy as np
import pytest
import torch
from PIL.Image import fromarray
from safetensors.torch import load_file, save_file

from tests.support.detectors import random_detector
from vitfast.oscar._inputs import Image
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._setup import SETUP_NAME
from vitfast.vinvl import Answerer, Captioner, Matcher, RegionExtractor

each_command = pytest.mark.parametrize(
    ("command", "model", "texts"),
    [("caption", "caption", []), ("ask", "vqa", ["a b"]), ("match", "retrieval", ["a b", "c d e"])],
)


def test_caption(vitfast, models, detector, photos, tmp_path):
    model = ("--model", models / "caption")
    vitfast("extract", photos, "--detector", detector, "--out", tmp_path)
    vitfast(
        "oscar", "predict", "caption", *model, "--data", tmp_path / "test.yaml", "--out", tmp_path / "out.tsv"
    )
    expected = [
        json.loads(line.split("\t")[1])[0] for line in (tmp_path / "out.tsv").read_text().splitlines()
    ]
    (photos / "zz.png").write_text("no picture")
    *found, broken = json.loads(
        vitfast("caption", photos, *model, "--detector", detector, "--json", status=1).out
    )
    assert "not a readable picture" in broken["error"]
    assert [row["caption"] for row in found] == [row["caption"] for row in expected]
    assert [row["score"] for row in found] == pytest.approx([row["conf"] for row in expected], abs=1e-4)
    assert len({row["score"] for row in found}) == 7
    path = photos / "photo_002.png"
    assert vitfast("caption", path, *model, "--detector", detector).out == f"{path}\t{found[2]['caption']}\n"
    assert Captioner(models / "caption", detector)(path) == (found[2]["caption"], found[2]["score"])


def test_ask(vitfast, models, detector, photos):
    path, questions = photos / "photo_001.png", ["a b", "c d e"]
    options = ("--model", models / "vqa", "--detector", detector)
    regions = RegionExtractor(detector)(path)
    expected = Pipeline.load(models / "vqa", "vqa").answer(
        questions, [Image(regions.features, regions.names)] * 2, 3
    )
    rows = json.loads(vitfast("ask", path, *questions, *options, "--top", 9, "--json").out)
    for row, question, answers in zip(rows, questions, expected, strict=True):
        assert row["question"] == question
        assert {one["answer"]: one["score"] for one in row["answers"]} == pytest.approx(
            dict(answers), abs=1e-4
        )
    assert vitfast("ask", path, "a b", *options).out.split()[-1] == expected[0][0][0]
    assert "not empty" in vitfast("ask", path, " ", *options, status=1).err


def test_match(vitfast, models, detector, photos):
    path, texts = photos / "photo_001.png", ["a b", "c d e", "f"]
    pipeline, extractor = Pipeline.load(models / "retrieval", "retrieval"), RegionExtractor(detector)
    regions = extractor(path)
    examples = [pipeline.inputs.match(text, Image(regions.features, regions.names)) for text in texts]
    expected = pipeline.model(**torch.utils.data.default_collate(examples))[0].softmax(1)[:, 1].tolist()
    assert min(abs(a - b) for a, b in itertools.combinations(expected, 2)) > 1e-3
    found = Matcher(models / "retrieval", extractor)(path, texts)
    assert dict(found) == pytest.approx(dict(zip(texts, expected, strict=True)), abs=1e-4)
    lines = vitfast("match", path, *texts, "--model", models / "retrieval", "--detector", detector).out
    ranked = [line.split("%")[1].strip() for line in lines.splitlines()]
    assert ranked == sorted(texts, key=dict(found).get, reverse=True)


def test_match_takes_a_folder(vitfast, models, detector, photos):
    matcher, paths = Matcher(models / "retrieval", detector), sorted(photos.iterdir())
    (photos / "zz.png").write_text("no picture")
    line = "match", photos, "a b", "c", "--model", models / "retrieval", "--detector", detector
    *rows, broken = json.loads(vitfast(*line, "--json", status=1).out)
    assert "not a readable picture" in broken["error"]
    assert rows == [
        {"image": str(path), **x._asdict()} for path in paths for x in matcher(path, ["a b", "c"])
    ]
    assert vitfast(*line, status=1).out.splitlines()[::3] == list(map(str, paths))


@each_command
def test_logits_that_are_not_finite_are_an_error(
    vitfast, models, detector, photos, tmp_path, command, model, texts
):
    weights = load_file(file := shutil.copytree(models / model, tmp_path / "model") / "model.safetensors")
    weights["bert.encoder.layer.1.output.dense.bias"][0] = torch.nan
    save_file({key: value.clone() for key, value in weights.items()}, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(file)
    line = command, photos / "photo_001.png", *texts, "--model", file.parent, "--detector", detector
    output = vitfast(*line, status=1)
    assert (output.out, "not finite" in output.err) == ("", True)


@each_command
def test_white_reaches_the_picture(vitfast, models, detector, tmp_path, command, model, texts):
    grey = np.random.default_rng(0).integers(256, size=(30, 40))
    fromarray(grey.astype(np.uint8)).save(tmp_path / "plain.png")
    fromarray(grey.astype(np.uint16) * 16).save(tmp_path / "deep.png")
    options = *texts, "--model", models / model, "--detector", detector, "--json"
    assert "--white" in vitfast(command, tmp_path / "deep.png", *options, status=1).err
    found = scores_in(vitfast(command, tmp_path / "deep.png", *options, "--white", 255 * 16))
    assert found == scores_in(vitfast(command, tmp_path / "plain.png", *options))


@pytest.mark.parametrize(("kind", "model", "room"), [(Answerer, "vqa", 11), (Matcher, "retrieval", 22)])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_text_that_is_cut_gets_a_warning(models, detector, photos, kind, model, room):
    reader, path = kind(models / model, detector), photos / "photo_001.png"
    with pytest.warns(UserWarning, match=f"reads only {room} tokens"):
        (cut,) = reader(path, "a " * room + "b")
    assert cut.score == reader(path, "a " * room)[0].score


def scores_in(output):
    return [float(x) for x in re.findall(r'"score": (\S+)', output.out)]


@each_command
def test_int8_changes_the_scores_a_little(vitfast, models, detector, photos, command, model, texts):
    line = command, photos / "photo_001.png", *texts, "--model", models / model, "--detector", detector
    usual, exact, narrow = (
        scores_in(vitfast(*line, "--json", "--device", "cpu", *options))
        for options in ((), ("--precision", "float32"), ("--precision", "int8"))
    )
    assert usual == exact != narrow
    assert narrow == pytest.approx(exact, abs=0.02)


def test_the_detectors_precisions(vitfast, detector, photos, tmp_path):
    line = "extract", photos / "photo_001.png", "--detector", detector, "--out", tmp_path, "--precision"
    assert "contradicts --dtype float16" in vitfast(*line, "float32", "--dtype", "float16", status=1).err
    features = set()
    for precision in ("float32", "bfloat16", "int8"):
        vitfast(*line, precision, "--name", precision, "--device", "cpu")
        assert json.loads((tmp_path / f"{precision}.extract.json").read_text())["dtype"] == precision
        features.add((tmp_path / f"{precision}.feature.tsv").read_text())
    assert len(features) == 3
    assert "with other dtype" in vitfast(*line, "float32", "--name", "int8", status=1).err


@pytest.mark.gpu
@each_command
def test_a_gpu_gives_the_same_scores(vitfast, models, detector, photos, command, model, texts):
    line = command, photos / "photo_001.png", *texts, "--model", models / model, "--detector", detector
    found, expected = (scores_in(vitfast(*line, "--json", "--device", device)) for device in ("cuda", "cpu"))
    assert expected
    assert found == pytest.approx(expected, abs=2e-3)


def test_the_originals_checkpoints_get_filter_mode_1(vitfast, models, detector, photos, tmp_path):
    def mode(model, **options):
        return Answerer(model, detector, **options).extractor.model.cfg.MODEL.ROI_HEADS.NMS_FILTER

    shutil.copytree(
        models / "vqa", original := tmp_path / "original", ignore=shutil.ignore_patterns(SETUP_NAME)
    )
    (original / "trainval_ans2label.pkl").write_bytes(pickle.dumps({"yes": 0, "no": 1, "two": 2}))
    assert [mode(models / "vqa"), mode(original)] == [2, 1]
    with pytest.warns(UserWarning, match="NMS_FILTER is 2, not 1$"):
        assert mode(original, nms_filter=2) == 2
    vitfast("extract", photos / "photo_001.png", "--detector", detector, "--out", tmp_path)
    (data := tmp_path / "q.json").write_text('[{"q": "a", "img_id": "photo_001", "q_id": 1}]')
    with pytest.warns(UserWarning, match="these features differs .*NMS_FILTER is 2, not 1$"):
        vitfast("oscar", "predict", "vqa", "--model", original, "--data", data, "--out", tmp_path / "a.json")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_remembers_its_detector(vitfast, models, detector, photos, tmp_path):
    """From one's own pictures, through a corpus and pre-training, to a match."""
    settings = "--nms-filter", 1, "--set", "MODEL.ROI_HEADS.DETECTIONS_PER_IMG=3"
    vitfast("extract", photos, "--detector", detector, "--out", tmp_path, *settings)
    (captions := tmp_path / "captions.json").write_text(json.dumps({f"photo_00{i}": ["a"] for i in range(7)}))
    corpus, model = tmp_path / "corpus.yaml", tmp_path / "model"
    vitfast("oscar", "corpus", "--features", tmp_path, "--captions", captions, "--out", corpus)
    start = "--model", models / "retrieval", "--steps", 1, "--batch-size", 2
    vitfast("oscar", "pretrain", *start, "--train", corpus, "--out", model)

    heads = Matcher(model, detector).extractor.model.cfg.MODEL.ROI_HEADS
    assert (heads.NMS_FILTER, heads.DETECTIONS_PER_IMG) == (1, 3)
    match = "match", photos / "photo_001.png", "a", "--model", model, "--detector"
    vitfast(*match, shutil.copytree(detector, tmp_path / "moved"), "--dtype", "bfloat16")
    random_detector(seed=1).save_pretrained(other := tmp_path / "other")
    with pytest.warns(UserWarning, match="was trained with: it has other weights$"):
        vitfast(*match, other)
    with pytest.warns(UserWarning, match="was trained with: MODEL.ROI_HEADS.NMS_FILTER is 2, not 1$"):
        vitfast(*match, detector, "--nms-filter", 2)

    evaluate = "oscar", "evaluate", "retrieval", "--model", model, "--data", captions, "--features"
    vitfast(*evaluate, tmp_path)
    vitfast("extract", photos, "--detector", other, "--out", other, *settings)
    with pytest.warns(UserWarning, match="the detector of these features differs"):
        vitfast(*evaluate, other)


def test_no_random_model_ever_answers(vitfast, models, detector, photos, tmp_path):
    def refusal(*options):
        output = vitfast("caption", photos, *options, status=1)
        assert not output.out
        return output.err.splitlines()[-1]

    assert "vinvl-base-image-captioning" in refusal()
    assert "vinvl_vg_x152c4.pth" in refusal("--model", models / "caption")
    assert "trained for vqa" in refusal("--model", models / "vqa", "--detector", detector)
    shutil.copytree(
        models / "retrieval", headless := tmp_path / "headless", ignore=shutil.ignore_patterns(SETUP_NAME)
    )
    assert "random" in refusal("--model", headless, "--detector", detector)
    random_detector({"MODEL.RESNETS.RES2_OUT_CHANNELS": 8}).save_pretrained(tmp_path / "wide")
    assert "38 wide" in refusal("--model", models / "caption", "--detector", tmp_path / "wide")
