import base64
import json
import os

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from tests.support.detectors import random_detector
from vitfast.cli import main
from vitfast.vinvl import AttrRCNN, RegionExtractor, Regions, _extraction
from vitfast.vinvl._inputs import prepare
from vitfast.vinvl._journal import Journal

WIDTH = 32 + 6


def extract(photos, detector, out, *options):
    return main(["extract", str(photos), "--detector", str(detector), "--out", str(out), *map(str, options)])


def rows(path):
    """As the original reads a TSV: by seeking to each offset of its index."""
    with path.open() as file:
        for offset in path.with_suffix(".lineidx").read_text().split():
            file.seek(int(offset))
            yield [field.strip() for field in file.readline().split("\t")]


def decode(text, count):
    return torch.tensor(np.frombuffer(base64.b64decode(text), np.float32).reshape(int(count), -1))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_regions_are_the_models_detections_in_the_pictures_pixels(detector, photos):
    model, path = AttrRCNN.from_pretrained(detector), photos / "photo_001.png"
    with torch.no_grad(), Image.open(path) as picture:
        expected = model(prepare(model.cfg, picture))[0].resize((60, 40))
    found = RegionExtractor(model)(path)
    assert all(param.requires_grad for param in model.roi_heads.parameters())  # it froze a copy
    torch.testing.assert_close(found.boxes, expected.bbox)
    torch.testing.assert_close(found.features[:, :-6], expected.get_field("box_features"))
    x1, y1, x2, y2 = found.boxes.T
    positions = torch.stack([x1 / 60, y1 / 40, x2 / 60, y2 / 40, (x2 - x1) / 60, (y2 - y1) / 40], 1)
    torch.testing.assert_close(found.features[:, -6:], positions)
    assert found.names == [f"thing {label}" for label in expected.get_field("labels").tolist()]
    labels, scores = (expected.get_field(name)[0] for name in ("attr_labels", "attr_scores"))
    assert list(found.attributes[0]) == [f"trait {label}" for label in labels[scores > 0].tolist()]


def test_a_pictures_regions_do_not_depend_on_its_neighbours(detector, photos):
    paths, extractor = sorted(photos.iterdir()), RegionExtractor(detector, batch_size=3)
    for path, found in zip(paths, extractor(paths), strict=True):
        torch.testing.assert_close(found.features, extractor(path).features, atol=1e-4, rtol=0)


def test_pil_images_are_turned_upright(detector, photos, tmp_path):
    extractor, exif = RegionExtractor(detector), Image.Exif()
    exif[0x0112] = 6
    with Image.open(photos / "photo_001.png") as picture:
        picture.transpose(Image.Transpose.ROTATE_90).convert("RGBA").save(tmp_path / "turned.png", exif=exif)
    with Image.open(tmp_path / "turned.png") as turned:
        assert torch.equal(extractor(turned).features, extractor(photos / "photo_001.png").features)


def test_given_boxes(detector, photos):
    extractor, path = RegionExtractor(detector), photos / "photo_001.png"
    found = extractor(path)
    again = extractor(path, boxes=found.boxes.flip(0))
    torch.testing.assert_close(again.features.flip(0), found.features, atol=1e-4, rtol=0)
    assert extractor(path, boxes=[]).features.shape == (0, WIDTH)
    assert torch.equal(extractor(path).features, found.features)


def test_another_detector_describes_the_boxes_of_an_extraction(detector, photos, tmp_path):
    (other := random_detector(seed=1)).save_pretrained(tmp_path / "other")
    extract(photos, detector, tmp_path / "first", "--layout", "retrieval")
    options = "--boxes", (given := tmp_path / "first" / "predictions.tsv"), "--batch-size", 2
    assert extract(photos, tmp_path / "other", tmp_path / "second", *options) == 0
    extractor = RegionExtractor(other)
    for (key, labels), (_, row) in zip(rows(given), rows(tmp_path / "second/test.feature.tsv"), strict=True):
        boxes, record = [one["rect"] for one in json.loads(labels)["objects"]], json.loads(row)
        expected = extractor(photos / f"{key}.png", boxes).features
        torch.testing.assert_close(decode(record["features"], len(boxes)), expected, atol=1e-4, rtol=0)
    assert extract(photos, tmp_path / "other", tmp_path / "second") == 1  # its own boxes are another result


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ({"photo_001": [[1, 2, 30, 20]]}, ""),
        ({"photo_001": []}, ""),
        ({"photo_1": []}, "whose key is 'photo_001'"),
        ({"photo_001": [[1, 2, 30]]}, "expected a list of boxes"),
        ({"photo_001": [[20, 20, 10, 5]]}, "x1 <= x2"),
        ({"photo_001": [[10, 20, 300, 200]]}, "is 60 x 40, so"),
    ],
)
def test_boxes_in_json(detector, photos, tmp_path, capsys, boxes, message):
    (path := tmp_path / "boxes.json").write_text(json.dumps(boxes))
    assert extract(photos / "photo_001.png", detector, tmp_path, "--boxes", path) == bool(message)
    assert message in capsys.readouterr().err
    if not message:
        ((_, found),) = rows(tmp_path / "test.label.tsv")
        assert [one["rect"] for one in json.loads(found)] == list(map(pytest.approx, boxes["photo_001"]))


def test_names_must_fit():
    model = random_detector()
    del model.label_map.classes[6]
    with pytest.raises(ValueError, match="has 5 classes"):
        RegionExtractor(model)
    model.label_map = None
    with pytest.raises(ValueError, match="no label map"):
        RegionExtractor(model)


def test_both_layouts(detector, photos, tmp_path):
    expected = RegionExtractor(detector, nms_filter=1)(sorted(photos.iterdir()))
    (captions := tmp_path / "captions.json").write_text("[]")
    out, options = photos / "out", ("--nms-filter", 1, "--key", "number")
    assert extract(photos, detector, out, *options, "--name", "val", "--captions", captions, "--draw") == 0
    assert extract(photos, detector, out, *options, "--layout", "retrieval") == 0
    files = yaml.safe_load((out / "val.yaml").read_text())
    assert (out / files["caption"]).samefile(captions)
    assert json.loads((out / "imageid2idx.json").read_text()) == {str(i): i for i in range(7)}
    tables = [
        rows(out / name) for name in (files["feature"], files["label"], "features.tsv", "predictions.tsv")
    ]
    for index, (regions, *row) in enumerate(zip(expected, *tables, strict=True)):
        assert [fields[0] for fields in row] == [str(index)] * 4
        feature, label, prediction = (json.loads(row[table][1]) for table in (0, 1, 3))
        assert torch.equal(decode(feature["features"], feature["num_boxes"]), regions.features)
        assert torch.equal(decode(row[2][2], row[2][1]), regions.features)
        assert [(one["class"], one["rect"]) for one in label] == [
            *zip(regions.names, regions.boxes.tolist(), strict=True)
        ]
        assert prediction == {"image_w": regions.size[0], "image_h": regions.size[1], "objects": label}
    with Image.open(out / "drawn" / "1.jpg") as drawn, Image.open(photos / "photo_001.png") as plain:
        assert np.abs(np.asarray(drawn, float) - np.asarray(plain)).mean() > 30


@pytest.mark.parametrize("layout", ["caption", "retrieval"])
def test_regions_are_read_back(detector, photos, tmp_path, layout):
    extract(photos, detector, tmp_path / "out", "--layout", layout)
    stored, extractor = Regions.read(tmp_path / "out"), RegionExtractor(detector)
    assert list(stored) == sorted(path.stem for path in photos.iterdir())
    for key, found in stored.items():
        expected = extractor(photos / f"{key}.png")
        assert (found.size, found.objects()) == (expected.size, expected.objects())
        assert torch.equal(found.features, expected.features)


def test_a_label_stays_inside_its_picture():
    def ink(corner):
        box = torch.tensor([[*corner, *corner]], dtype=torch.float32)
        regions = Regions((120, 60), box, ["traffic light"], torch.ones(1), [{}], torch.ones(1, 6))
        return int((np.asarray(regions.draw(Image.new("RGB", (120, 60), "white"))).max(2) < 128).sum())

    assert ink((119, 59)) == ink((5, 5)) > 30


def test_a_finished_extraction_can_be_drawn(detector, photos, tmp_path):
    extract(photos, detector, tmp_path / "once", "--draw")
    for options in ((), ("--draw",)):
        assert extract(photos, detector, tmp_path / "later", *options) == 0
    assert contents(tmp_path / "later" / "drawn") == contents(tmp_path / "once" / "drawn") != {}


@pytest.mark.parametrize("name", ["test.label.lineidx", "drawn/photo_003.jpg"])
def test_no_file_of_the_users_is_replaced(detector, photos, tmp_path, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    assert extract(photos, detector, tmp_path / "out", "--draw") == 1
    assert mine.read_text() == "mine"


def test_nor_one_that_came_during_the_extraction(detector, photos, tmp_path):
    extract(photos, detector, whole := tmp_path / "whole")
    extract(photos, detector, out := tmp_path / "out", "--shard", "0/2")
    (out / "test.yaml").write_text("mine")
    assert extract(photos, detector, out, "--shard", "1/2") == 1
    assert (out / "test.yaml").rename(tmp_path / "moved").read_text() == "mine"
    assert extract(photos, detector, out) == 0
    assert contents(out) == contents(whole)


def test_unreadable_pictures_and_odd_names(detector, photos, tmp_path, capsys):
    (photos / "photo_002.png").write_bytes(b"not a picture")
    (photos / "notes.txt").write_text("stray")
    (photos / "sub").mkdir()
    (photos / "photo_003.png").rename(photos / "sub" / "tab\tand\nbreak é.PNG")
    assert extract(photos, detector, tmp_path / "out") == 1
    assert "photo_002.png: not a readable picture" in capsys.readouterr().err
    keys = [row[0] for row in rows(tmp_path / "out" / "test.feature.tsv")]
    assert keys == [*(f"photo_00{i}" for i in (0, 1, 4, 5, 6)), "sub/tab\\tand\\nbreak é"]
    assert list(json.loads((tmp_path / "out" / "test.extract.json").read_text())["unreadable"]) == [
        "photo_002"
    ]


def test_a_killed_run_resumes_with_no_row_lost_or_doubled(detector, photos, tmp_path, monkeypatch):
    extract(photos, detector, whole := tmp_path / "whole")
    out, append, done = tmp_path / "out", Journal.append, []

    def dies_inside_the_fourth_row(journal, number, *fields):
        append(journal, number, *fields)
        done.append(number)
        if len(done) == 4:
            os.truncate(journal._own, journal._own.stat().st_size - 100)
            raise KeyboardInterrupt

    def disk_is_full(path, rows):
        raise OSError("No space left on device")

    monkeypatch.setattr(Journal, "append", dies_inside_the_fourth_row)
    assert extract(photos, detector, out) == 130
    assert extract(photos, detector, out, "--nms-filter", 1) == 1
    assert extract(photos, detector, out, "--shard", "1/2") == 0
    with monkeypatch.context() as patch:
        patch.setattr(_extraction, "write_tsv", disk_is_full)
        assert extract(photos, detector, out, "--shard", "0/2") == 1
    assert not list(out.glob("*.tsv"))
    for _ in range(2):
        assert extract(photos, detector, out) == 0
        assert contents(out) == contents(whole)
    assert done == [0, 1, 2, 3, 3, 5, 4, 6]


@pytest.mark.parametrize("shard", ["0/1", "0/2"])
def test_another_picture_or_backbone_of_the_same_size_is_noticed(detector, photos, tmp_path, capsys, shard):
    Image.new("RGB", (40, 30), "red").save(photos / "a.bmp")
    assert extract(photos, detector, tmp_path / "out", "--shard", shard) == 0
    (other := random_detector()).backbone.body.stem.bn1.bias.add_(1)
    other.save_pretrained(tmp_path / "other")
    assert extract(photos, tmp_path / "other", tmp_path / "out") == 1
    assert "with other network" in capsys.readouterr().err
    Image.new("RGB", (40, 30), "blue").save(photos / "a.bmp")
    assert extract(photos, detector, tmp_path / "out") == 1
    assert "with other pictures" in capsys.readouterr().err


def test_ranks_come_from_the_launcher(detector, photos, tmp_path, monkeypatch):
    extract(photos, detector, tmp_path / "whole")
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in (2, 0, 1):
        assert not (tmp_path / "out" / "test.yaml").exists()
        monkeypatch.setenv("RANK", str(rank))
        assert extract(photos, detector, tmp_path / "out") == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_mistakes_end_in_one_line_and_overwrite_nothing(detector, photos, tmp_path, capsys):
    def refusal(*arguments):
        assert main(["extract", str(photos), "--out", str(tmp_path), *map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "vinvl_vg_x152c4.pth" in refusal()
    assert "--name must be" in refusal("--detector", detector, "--name", "../up")
    (tmp_path / "test.label.tsv").write_text("mine")
    assert "exists already" in refusal("--detector", detector)
    assert (tmp_path / "test.label.tsv").read_text() == "mine"
    (photos / "photo_001.jpg").write_bytes(b"")
    assert "would share the key" in refusal("--detector", detector)
