"""The original's own answers."""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support.golden import golden
from vitfast.vinvl import AttrRCNN, BoxList, _filters, load_config
from vitfast.vinvl._config import flatten
from vitfast.vinvl._inputs import prepare

DETECTOR_CALLS = [
    *("agnostic", "agnostic_legacy_nms", "filter1", "filter1_legacy_nms"),
    *("filter1_regression", "filter0_regression", "given_boxes"),
]


def read(case):
    calls = json.loads((golden(case) / "case.json").read_text())["calls"]
    return {call["name"]: call for call in calls}, load_file(golden(case) / "io.safetensors")


def overrides(call):
    return call["config"] | {"MODEL.NMS_CONVENTION": call["nms"]}


def assert_close(found, expected, name, tolerance=1e-4):
    if not expected.numel():
        assert not len(found), name
        return
    allowed = tolerance * expected.abs().max().item() if expected.is_floating_point() else 0
    torch.testing.assert_close(found, expected, atol=allowed, rtol=0, msg=lambda text: f"{name}: {text}")


def run(name):
    calls, io = read("detector")
    call = calls[name]
    model = AttrRCNN.from_pretrained(golden("detector"), overrides(call)).train(call.get("train", False))
    images, targets = [io[key] for key in call["tensors"]["images"]], []
    for image, fields in zip(images, call["tensors"].get("targets", []), strict=False):
        targets.append(BoxList(io[fields["boxes"]], (image.shape[2], image.shape[1])))
        for field in fields.keys() - {"boxes"}:
            targets[-1].add_field(field, io[fields[field]])
    with torch.set_grad_enabled(model.training):
        return model, model(images, targets or None), call, io


@pytest.mark.parametrize("name", DETECTOR_CALLS)
def test_detections(name):
    _, results, call, io = run(name)
    for index, (result, expected) in enumerate(zip(results, call["outputs"], strict=True)):
        assert set(result.fields()) - {"boxes_all"} == expected.keys() - {"boxes", "boxes_original_size"}
        with Image.open(golden("detector") / f"image{index}.png") as picture:
            found = {"boxes": result.bbox, "boxes_original_size": result.resize(picture.size).bbox}
        for field, key in expected.items():
            real = io[expected["attr_scores"]] > 0 if field == "attr_labels" else ...
            assert_close((found | result.extra_fields)[field][real], io[key][real], key)


def test_losses_and_gradients():
    model, losses, call, io = run("train")
    assert list(losses) == list(call["outputs"])
    for name, key in call["outputs"].items():
        assert_close(losses[name].detach(), io[key].squeeze(), name)
    sum(losses.values()).backward()
    for name, key in call["grads"].items():
        # Rounding flips a few of stage 5's ReLUs, which moves the gradients of the convolutions before them.
        assert_close(model.get_parameter(name).grad, io[key], name, 1e-2 if ".conv" in name else 1e-4)
    frozen = {name.split(".")[2] for name, param in model.named_parameters() if param.grad is None}
    assert frozen == {"stem", "layer1"}


def test_preprocessing():
    cfg, (_, io) = load_config(golden("detector") / "config.json"), read("detector")
    for index in range(2):
        with Image.open(golden("detector") / f"image{index}.png") as picture:
            assert_close(prepare(cfg, picture.convert("RGB")), io[f"all.in.images.{index}"], "image", 1e-6)


def test_post_processing():
    calls, io = read("detector_postprocess")
    assert len(calls) >= 7
    for call in calls.values():
        cfg, given = (
            load_config(golden("detector_postprocess") / "config.json", overrides(call)),
            call["tensors"],
        )
        proposals = [io[key] for key in given["proposals"]]
        sizes = [(call["kwargs"]["image_width"], call["kwargs"]["image_height"])] * len(proposals)
        results, _ = _filters.detections(
            cfg, io[given["class_logits"]], None, io[given["features"]], proposals, sizes
        )
        for result, expected in zip(results, call["outputs"], strict=True):
            for field, key in expected.items():
                assert_close(result.bbox if field == "boxes" else result.get_field(field), io[key], key, 1e-6)


def test_the_full_size_model_has_the_released_keys_shapes_and_settings():
    expected = json.loads(golden("x152c4_state_dict_shapes.json").read_text())
    released = load_config(golden("x152c4_config.json"))
    with torch.device("meta"):
        assert {key: list(value.shape) for key, value in AttrRCNN(released).state_dict().items()} == expected
    assert flatten(load_config()).items() <= flatten(released).items()


def test_anchors():
    stored = torch.load(golden("detector") / "model.pth")["model"]["rpn.anchor_generator.cell_anchors.0"]
    built = AttrRCNN(load_config(golden("detector") / "config.json")).rpn.anchor_generator
    assert torch.equal(built(1, 1), stored)
