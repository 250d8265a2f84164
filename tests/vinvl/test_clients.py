"""Programs that were written for scene_graph_benchmark, and its authors' files."""

import base64
import json
import random

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from yacs.config import CfgNode

from tests.support.detectors import NARROW, random_detector
from vitfast import vinvl
from vitfast.io import write_tsv
from vitfast.oscar._data.images import Images, feature_files
from vitfast.vinvl import AttrRCNN, BoxList, LabelMap, RegionExtractor, Regions, load_config

SCRIPT_KEYS = {"SOLVER": {"STEPS": "(8, 9.0)"}, "DISTRIBUTED_BACKEND": "gloo", "OUTPUT_DIR": "out"}


def nested(cfg):
    return json.loads(json.dumps(cfg))


@torch.no_grad()
def test_a_client_of_the_original(photos, tmp_path):
    source = random_detector()
    torch.save({"model": source.state_dict()}, weights := tmp_path / "weights.pth")
    (file := tmp_path / "x.yaml").write_text(yaml.safe_dump(nested(load_config(None, NARROW)) | SCRIPT_KEYS))

    cfg = vinvl.cfg.clone()
    assert isinstance(cfg, CfgNode)
    cfg.set_new_allowed(True)
    cfg.merge_from_list(["MODEL.DEVICE", "cpu"])
    cfg.merge_from_other_cfg(vinvl.sg_cfg)
    cfg.set_new_allowed(False)
    cfg.merge_from_file(file)
    cfg.local_rank = 0
    cfg.merge_from_list(["MODEL.WEIGHT", str(weights), "MODEL.ROI_HEADS.NMS_FILTER", "2"])
    cfg.merge_from_list(["TEST.OUTPUT_FEATURE", "True", "TEST.IGNORE_BOX_REGRESSION", True])
    with pytest.raises(ValueError, match=r"did you mean MODEL\.ROI_HEADS\.NMS_FILTER"):
        cfg.merge_from_list(["MODEL.ROI_HEADS.FILTER", 1])
    cfg.freeze()
    model = AttrRCNN(cfg).to(cfg.MODEL.DEVICE).eval()
    parameters = list(model.parameters())
    vinvl.DetectronCheckpointer(cfg, model, save_dir=cfg.OUTPUT_DIR).load(cfg.MODEL.WEIGHT)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    with Image.open(photos / "photo_001.png") as picture:
        pixels, target = vinvl.build_transforms(cfg, is_train=False)(picture, target=None)
    found = model(pixels.to(model.device), target)[0].to("cpu").resize((60, 40))

    expected = RegionExtractor(source)(photos / "photo_001.png")
    torch.testing.assert_close(found.bbox, expected.boxes, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.get_field("box_features"), expected.features[:, :-6], atol=1e-4, rtol=0)


def test_the_latest_checkpoint_wins(tmp_path):
    for seed in (1, 2):
        torch.save(random_detector(seed=seed).state_dict(), tmp_path / f"{seed}.pth")
    (tmp_path / "last_checkpoint").write_text(f"{tmp_path / '2.pth'}\n")
    model = random_detector()
    for use_latest, seed in [(True, 2), (False, 1)]:
        vinvl.DetectronCheckpointer(model.cfg, model, tmp_path).load(tmp_path / "1.pth", use_latest)
        torch.testing.assert_close(model.state_dict(), random_detector(seed=seed).state_dict())


def test_the_training_transform_keeps_a_box_on_its_thing():
    (picture := Image.new("RGB", (40, 20))).paste("white", (4, 2, 12, 10))
    transform, lefts = vinvl.build_transforms(load_config(None, NARROW), is_train=True), set()
    vinvl.set_seed(0, 0)
    for _ in range(20):
        pixels, target = transform(picture, BoxList([[4, 2, 11, 9]], picture.size))
        x1, y1, x2, y2 = target.bbox[0].round().int().tolist()
        assert pixels[:, y1:y2, x1:x2].mean() > 100
        lefts.add(x1)
    assert len(lefts) == 4  # two sizes, flipped or not


def test_set_seed():
    def draws():
        vinvl.set_seed(7, 0)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws() == draws()


@pytest.mark.parametrize("key", ["MODEL.ROI_HEADS.NMS_FILTER", "MODEL.ROI_HEADS.NM_FILTER"])
def test_a_flat_key_beside_the_nested_one_changes_nothing(key):
    (cfg := load_config(None, NARROW)).update({key: 2})
    with pytest.warns(UserWarning, match=f"{key} = 2 is ignored"):
        assert AttrRCNN(cfg).cfg.MODEL.ROI_HEADS.NMS_FILTER == cfg.MODEL.ROI_HEADS.NMS_FILTER == 0


def test_a_folder_as_the_authors_leave_it(tmp_path):
    source, dump = random_detector(), nested(load_config(None, NARROW))
    torch.save({"model": source.state_dict()}, tmp_path / "model_final.pth")
    heads = dump["MODEL"]["ROI_HEADS"]
    heads["NM_FILTER"], heads["NMS_TYPE"] = heads.pop("NMS_FILTER") + 1, "nms"
    dump["INPUT"]["FLIP_PROB_TRAIN"] = dump["INPUT"].pop("HORIZONTAL_FLIP_PROB_TRAIN") / 2
    dump["INPUT"] |= {"VERTICAL_FLIP_PROB_TRAIN": 0.0, "CROP_MIN_SCALE": 0.3}
    shared = {"POOLER_RESOLUTION": 14, "POOLER_SAMPLING_RATIO": 0, "SHARE_BOX_FEATURE_EXTRACTOR": True}
    dump["MODEL"] |= {f"ROI_{part}_HEAD": shared for part in ("MASK", "KEYPOINT", "RELATION")}
    (tmp_path / "attr_frcnn_X152C4.yaml").write_text(yaml.safe_dump(dump))
    ids = {name: index for index, name in source.label_map.classes.items()}
    (tmp_path / "vg_class2ind.json").write_text(json.dumps(ids))
    model = AttrRCNN.from_pretrained(tmp_path)
    assert (model.cfg.MODEL.ROI_HEADS.NMS_FILTER, model.cfg.INPUT.HORIZONTAL_FLIP_PROB_TRAIN) == (1, 0.25)
    assert model.label_map.classes == source.label_map.classes
    (tmp_path / "vg_class2ind.json").unlink()
    (tmp_path / "train.labelmap.tsv").write_bytes(("\ufeff" + "\r\n".join(ids) + "\r\n\r\n").encode())
    assert AttrRCNN.from_pretrained(tmp_path).label_map.classes == source.label_map.classes


def test_doubtful_label_maps(tmp_path):
    (path := tmp_path / "x.labelmap.tsv").write_text("cat\n\ndog\n")
    with pytest.raises(ValueError, match="line 2"):
        LabelMap.read(path)
    (path := tmp_path / "x_class2ind.json").write_text('{"bear": 1, "teddy bear": 1}')
    with pytest.warns(UserWarning, match="teddy bear"):
        assert LabelMap.read(path).classes == {1: "bear"}


def test_pictures_in_a_tsv_file(vitfast, detector, photos, tmp_path):
    paths, keys = sorted(photos.iterdir())[:3], ["7", "8", "../../up"]
    rows = [
        (key, base64.b64encode(path.read_bytes()).decode()) for key, path in zip(keys, paths, strict=True)
    ]
    write_tsv(tmp_path / "img.tsv", [*rows, ("bad", "?")])
    (tmp_path / "rows.tsv").write_text("2\n0\n2\n3\n")
    (data := tmp_path / "data.yaml").write_text("img: img.tsv\nlinelist: rows.tsv\n")
    output = vitfast("extract", data, "--detector", detector, "--out", tmp_path / "out", "--draw", status=1)
    assert "img.tsv, row 4: expected a picture in base64" in output.err
    found, extractor = Regions.read(tmp_path / "out"), RegionExtractor(detector)
    assert list(found) == [keys[2], keys[0]]
    for index in (0, 2):
        assert torch.equal(found[keys[index]].features, extractor(paths[index]).features)
    assert len(list((tmp_path / "out" / "drawn").rglob("*.jpg"))) == len(list(tmp_path.rglob("*.jpg"))) == 2


@pytest.mark.parametrize(
    "size", [[40, 60], ['[{"height": 40, "width": 60}]'], ['{"height": 40, "width": 60}']]
)
def test_the_originals_predictions_are_features(detector, photos, tmp_path, size):
    regions = RegionExtractor(detector)(photos / "photo_001.png")
    pooled = (base64.b64encode(row[:-6].numpy().tobytes()).decode() for row in regions.features)
    objects = [one | {"feature": values} for one, values in zip(regions.objects(), pooled, strict=True)]
    write_tsv(tmp_path / "predictions.tsv", [("a", json.dumps({"objects": objects, "relations": None}))])
    files = feature_files([tmp_path], tmp_path)
    with pytest.raises(ValueError, match=r"sizes.*hw\.tsv"):
        Images(files).read("a")
    write_tsv(tmp_path / "test.hw.tsv", [("a", *size)])
    image = Images(files, files).read("a")
    assert torch.equal(image.features, regions.features)
    assert image.names == regions.names
