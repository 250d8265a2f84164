"""Settings and checkpoints."""

import json
import os

import pytest
import torch

from tests.support.detectors import NARROW, random_detector
from vitfast.vinvl import AttrRCNN, load_config

YAML = """\
MODEL:
    META_ARCHITECTURE: "AttrRCNN"
    WEIGHT: "somewhere/model.pth"
    RPN:
      ANCHOR_SIZES: (16, 48)  # a Python literal
      ANCHOR_STRIDE: (16,)
      NMS_THRESH: 6e-1
    ATTRIBUTE_ON: True
DATASETS:
    TEST: ("a.yaml",)
INPUT:
    PIXEL_MEAN: [1, 2, 3.5]
"""


@pytest.mark.parametrize(
    "text",
    [
        YAML,
        "\ufeff" + YAML.replace("\n", "\r\n"),
        YAML.lower().replace("attrrcnn", "AttrRCNN"),
        YAML.replace("    ", "\t"),
    ],
)
def test_yaml(text, tmp_path):
    (path := tmp_path / "settings.yaml").write_bytes(text.encode())
    cfg = load_config(path, {"MODEL.ROI_HEADS.NMS_FILTER": "1", "TEST.IMS_PER_BATCH": 2})
    assert (cfg.MODEL.RPN.ANCHOR_SIZES, cfg.MODEL.RPN.NMS_THRESH) == ((16, 48), 0.6)
    assert (cfg.MODEL.ROI_HEADS.NMS_FILTER, cfg.MODEL.ATTRIBUTE_ON) == (1, True)
    assert (cfg.INPUT.PIXEL_MEAN, cfg.INPUT.MIN_SIZE_TEST, cfg.DATASETS.TEST) == (
        (1, 2, 3.5),
        800,
        ("a.yaml",),
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"MODEL.ROI_HEADS.NMS_FILTRE": 1}, "did you mean MODEL.ROI_HEADS.NMS_FILTER"),
        ({"TEST.OUTPUT_FEATURES": True}, "did you mean TEST.OUTPUT_FEATURE"),
        ({"MODEL.ROI_HEADS.NMS_FILTER": 3}, "must be 0 or 1 or 2"),
        ({"MODEL.ROI_HEADS.SCORE_THRESH": "0,2"}, "must be a number"),
        ({"MODEL.ROI_HEADS.NMS": 50}, "from 0 to 1"),
        ({"MODEL.BACKBONE.CONV_BODY": "R-50-FPN"}, "R-152-C4"),
        ({"MODEL.RELATION_ON": True}, "must be False"),
        ({"INPUT.PIXEL_MEAN": (1, 2)}, "3 numbers"),
        ({"INPUT.MIN_SIZE_TEST": 0}, "from 1 to 8,192"),
        ({"INPUT.MIN_SIZE_TRAIN": "(1, 1000000)"}, "from 1 to 8,192"),
        ({"MODEL.RESNETS.NUM_GROUPS": 10**9}, "from 1 to 4,096"),
        ({"MODEL.RPN.ANCHOR_SIZES": [8] * 1000}, "1 to 256 numbers"),
        ({"MODEL.RPN.MIN_SIZE": "-" * 100_000 + "1"}, "must be a number"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(ValueError, match=message):
        load_config(None, overrides)


NESTED_ALIASES = "MODEL: &a0 {}\n" + "".join(f"A{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(10))


@pytest.mark.parametrize(
    "text", ["", "- 1", "MODEL: [", "MODEL: 3", "MODEL: &a {RPN: *a}", '{"hidden_size": 8}', NESTED_ALIASES]
)
def test_a_bad_settings_file_is_named(text, tmp_path):
    (path := tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.yaml"):
        load_config(path)


def assert_same(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert found.label_map == expected.label_map
    assert found.attribute.feature_extractor is found.roi_heads.box.feature_extractor
    free = [[param.requires_grad for param in model.parameters()] for model in (found, expected)]
    assert free[0] == free[1]


def test_hub_options_reach_the_download(detector, monkeypatch):
    asked = {}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, **given: asked.update(given) or detector
    )
    assert "secret" not in str(AttrRCNN.from_pretrained("owner/name", token="secret").cfg)
    assert asked["token"] == "secret"


def test_saving_and_loading(tmp_path):
    (model := random_detector()).save_pretrained(tmp_path)
    assert_same(loaded := AttrRCNN.from_pretrained(tmp_path), model)
    assert loaded.cfg == model.cfg
    assert not loaded.training
    (tmp_path / "config.json").write_text(json.dumps(model.cfg | {"VITFAST_FORMAT": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        AttrRCNN.from_pretrained(tmp_path)


def test_the_originals_files(tmp_path):
    model, path = random_detector(), tmp_path / "vinvl_vg_x152c4.pth"
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"model": state, "iteration": 9}, path, _use_new_zipfile_serialization=False)
    model.label_map.write(tmp_path / "VG-SGG-dicts-vgoi6-clipped.json")
    for name in (tmp_path, path):
        assert_same(AttrRCNN.from_pretrained(name, NARROW), model)
    with pytest.raises(ValueError, match=r"cls_score.weight is \(7, 32\), not \(9, 32\)"):
        AttrRCNN.from_pretrained(path, NARROW | {"MODEL.ROI_BOX_HEAD.NUM_CLASSES": 9})
    torch.save({key: value for key, value in state.items() if "fc_attr" not in key}, path)
    with pytest.raises(ValueError, match=r"fc_attr\.weight is missing"):
        AttrRCNN.from_pretrained(path, NARROW)
    torch.save(random_detector({"MODEL.BACKBONE.CONV_BODY": "R-101-C4"}).state_dict(), path)
    with pytest.raises(ValueError, match="deeper"):
        AttrRCNN.from_pretrained(path, NARROW)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_cannot_run_code(tmp_path):
    torch.save({"model": MakesFolder(tmp_path / "made")}, path := tmp_path / "model.pth")
    with pytest.raises(ValueError, match="tensors and plain values"):
        AttrRCNN.from_pretrained(tmp_path, NARROW)
    assert not (tmp_path / "made").exists()
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        AttrRCNN.from_pretrained(tmp_path, NARROW)


def test_no_weights_says_what_to_get(tmp_path):
    for name in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=r"vinvl_vg_x152c4\.pth"):
            AttrRCNN.from_pretrained(name)
