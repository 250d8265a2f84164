import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from tests.support.towers import LENGTH, save_towers
from vitfast.vinvl import Matcher, PhotoIndex, RegionExtractor
from vitfast.vinvl._towers import Towers


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_towers(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@torch.no_grad()
def cosines(encoder, paths, text):
    """As transformers' documentation computes them."""
    model = transformers.AutoModel.from_pretrained(encoder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    processor = transformers.AutoImageProcessor.from_pretrained(encoder, backend="pil")
    if model.config.model_type == "clip":
        tokens = tokenizer(text, return_tensors="pt")
    else:
        padding = {"padding": "max_length", "max_length": LENGTH, "return_attention_mask": False}
        tokens = tokenizer(text, return_tensors="pt", **padding)
    pictures = [Image.open(path).convert("RGB") for path in paths]
    output = model(**tokens, **processor(pictures, return_tensors="pt"))
    return dict(zip(paths, (output.image_embeds @ output.text_embeds[0]).tolist(), strict=True))


def assert_current(index, encoder):
    expected = cosines(encoder, sorted(index.folder.rglob("*.png")), "a b")
    hits = index.search("a b", top=99)
    assert dict(hits) == pytest.approx(expected, abs=1e-5)
    assert [hit.score for hit in hits] == sorted(dict(hits).values(), reverse=True)


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_scores_are_those_of_transformers(family, photos, tmp_path):
    encoder = save_towers(tmp_path / family, family)
    Image.new("RGB", (1, 3), "teal").save(photos / "dot.png")
    assert_current(index := PhotoIndex(photos, encoder, batch_size=3), encoder)
    assert index.search("a b", top=2) == index.search("a b")[:2]
    assert index.index.is_relative_to(tmp_path / "cache")
    with pytest.warns(UserWarning, match=f"reads only {LENGTH} tokens"):
        assert index.search("a " * 20) == index.search("a " * (LENGTH - 1))


def test_only_new_and_changed_pictures_are_embedded(photos, encoder):
    Image.new("RGB", (9, 9), "red").save(edited := photos / "flat.png", "BMP")
    index = PhotoIndex(photos, encoder)
    assert index.update() == (8, 0, 0)
    assert PhotoIndex(photos, encoder).update() == (0, 0, 0)
    before = edited.stat()
    Image.new("RGB", (9, 9), "blue").save(edited, "BMP")  # of the same size, and with its old time
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    (photos / "sub").mkdir()
    (photos / "photo_000.png").rename(photos / "sub" / os.fsdecode(b"caf\xe9.png"))
    shutil.copy(photos / "photo_001.png", photos / "copy.png")
    (photos / "photo_002.png").unlink()
    assert index.update() == (1, 2, 0)
    assert_current(index, encoder)
    size = (index.index / "vectors.f32").stat().st_size
    Image.new("RGB", (9, 9), "green").save(photos / "new.png")
    assert index.update() == (1, 0, 0)
    assert_current(index, encoder)
    assert (index.index / "vectors.f32").stat().st_size == size


def test_an_interrupted_run_loses_nothing(photos, encoder, monkeypatch):
    embed, batches = Towers.pictures, []

    def stops_at_the_third(towers, pixels):
        batches.append(len(pixels))
        if len(batches) == 3:
            raise KeyboardInterrupt
        return embed(towers, pixels)

    monkeypatch.setattr(Towers, "pictures", stops_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        (index := PhotoIndex(photos, encoder, batch_size=2)).update()
    with (index.index / "vectors.f32").open("ab") as matrix:  # as a kill inside a write leaves it
        matrix.write(b"\xff" * 70)
    assert index.update().embedded == 3
    assert_current(index, encoder)


def test_an_index_serves_one_encoder_and_one_folder(photos, encoder, tmp_path):
    own, place = shutil.copytree(encoder, tmp_path / "own"), tmp_path / "index"
    PhotoIndex(photos, encoder, place).update()
    assert PhotoIndex(photos, own, place).update().embedded == 0
    with pytest.raises(ValueError, match="another encoder"):
        PhotoIndex(photos, own, place, precision="int8").update()
    usual = PhotoIndex(photos, own).index
    save_towers(own, seed=1)
    with pytest.raises(ValueError, match="another encoder"):
        PhotoIndex(photos, own, place).update()
    assert PhotoIndex(photos, own).index != usual
    moved = shutil.copytree(photos, tmp_path / "moved")
    with pytest.raises(ValueError, match="is the index of"):
        PhotoIndex(moved, encoder, place).update()
    shutil.rmtree(photos)
    assert PhotoIndex(moved, encoder, place).update() == (0, 0, 0)


def test_a_damaged_or_later_index_is_refused(photos, encoder):
    (index := PhotoIndex(photos, encoder)).update()
    os.truncate(index.index / "vectors.f32", 100)
    with pytest.raises(ValueError, match="cut short"):
        index.search("a")
    (database := sqlite3.connect(index.index / "index.sqlite")).execute("PRAGMA user_version = 2")
    database.close()
    with pytest.raises(ValueError, match="format version 2"):
        index.search("a")
    (index.index / "index.sqlite").write_text("mine" * 100)
    with pytest.raises(ValueError, match="no photo index"):
        index.search("a")


def test_white_is_part_of_a_deep_picture(photos, encoder):
    Image.new("I;16", (9, 9), 2000).save(deep := photos / "deep.png")
    with pytest.warns(UserWarning, match="--white"):
        assert PhotoIndex(photos, encoder).update().unreadable == 1
    scores = [dict(PhotoIndex(photos, encoder, white=white).search("a"))[deep] for white in (4095, 2000)]
    assert scores[0] != scores[1]


def test_the_command(vitfast, photos, encoder, tmp_path):
    line = "search", photos, "a b", "c", "--encoder", encoder, "--top", 3
    rows = json.loads(vitfast(*line, "--json", "--draw", sheet := photos / "sheet.png").out)
    paths = sorted(photos.glob("photo_*"))
    for row, text in zip(rows, ("a b", "c"), strict=True):
        best = sorted(cosines(encoder, paths, text).items(), key=lambda pair: -pair[1])[:3]
        results = [{"image": str(path), "score": pytest.approx(score, abs=1e-5)} for path, score in best]
        assert row == {"text": text, "results": results}
    with Image.open(sheet) as drawn:
        assert len(drawn.getcolors(10**6)) > 1000
    (photos / "broken.jpg").write_text("no picture")
    output = vitfast(*line[:-1], 99, "--draw", sheet, status=1)
    assert "broken.jpg: not a readable picture" in output.err
    lines = output.out.splitlines()
    assert (len(lines), lines[0], lines[8]) == (16, "a b", "c")
    assert lines[1].split() == [f"{rows[0]['results'][0]['score']:.3f}", rows[0]["results"][0]["image"]]


def test_oscar_ranks_the_shortlist_again(vitfast, photos, encoder, models, detector, monkeypatch):
    shortlist = [hit.image for hit in PhotoIndex(photos, encoder).search("a b", top=4)]
    matcher = Matcher(models / "retrieval", detector)
    expected = sorted(((matcher(path, "a b")[0].score, path) for path in shortlist), reverse=True)[:3]
    load, seen = RegionExtractor._load, []
    monkeypatch.setattr(RegionExtractor, "_load", lambda *given: seen.append(given[1]) or load(*given))
    line = "search", photos, "a b", "--encoder", encoder, "--top", 3, "--shortlist", 4, "--json"
    line += "--model", models / "retrieval", "--detector", detector
    for _ in range(2):
        (row,) = json.loads(vitfast(*line).out)
        assert [(one["score"], Path(one["image"])) for one in row["results"]] == expected
        assert seen == shortlist
    vitfast(*line, "--set", "MODEL.ROI_HEADS.DETECTIONS_PER_IMG=2")
    assert seen == 2 * shortlist


@pytest.mark.gpu
def test_a_gpu_finds_the_same(photos, encoder, tmp_path):
    found, expected = (
        PhotoIndex(photos, encoder, tmp_path / x, device=x).search("a") for x in ("cuda", "cpu")
    )
    assert dict(found) == pytest.approx(dict(expected), abs=2e-3)


def test_mistakes_come_before_any_embedding(vitfast, photos, encoder, models, tmp_path):
    before = (photos / "photo_001.png").read_bytes()
    (tmp_path / "empty").mkdir()
    for words, message in [
        ((tmp_path / "absent", "a"), "no such folder"),
        ((tmp_path / "empty", "a"), "holds no pictures"),
        ((photos, " "), "not empty"),
        ((photos, "a", "--shortlist", 5), "needs --model"),
        ((photos, "a", "--model", models / "retrieval"), "--detector is missing"),
        ((photos, "a", "--encoder", models / "retrieval"), "retrieval"),
        ((photos, "a", "--draw", tmp_path / "sheet.txt"), ".jpg or .png"),
        ((photos, "a", "--draw", photos / "photo_001.png"), "would replace one of the pictures"),
        ((photos, "a", "--index", photos / "photo_001.png"), "is a file"),
    ]:
        assert message in vitfast("search", "--encoder", encoder, *words, status=1).err
    assert (photos / "photo_001.png").read_bytes() == before
    assert not (tmp_path / "cache").exists()


def test_vectors_that_are_not_finite_are_an_error(vitfast, photos, encoder, tmp_path):
    model = transformers.AutoModel.from_pretrained(broken := shutil.copytree(encoder, tmp_path / "broken"))
    model.vision_model.post_layernorm.bias.data[0] = torch.nan
    model.save_pretrained(broken)
    assert "not finite" in vitfast("search", photos, "a", "--encoder", broken, status=1).err
