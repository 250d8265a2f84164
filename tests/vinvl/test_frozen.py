"""A frozen detector gives the answers of its modules, whatever is done to them, and `unfreeze` undoes all."""

import copy
import io
import lzma
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import vitfast
from tests.support.detectors import random_detector
from vitfast.vinvl import BoxList, RegionExtractor

BOXES = torch.tensor([[3.0, 4.5, 60.0, 50.0], [40.0, 10.0, 95.0, 69.0], [-50.0, -40.0, 30.0, 130.0]])
GIVEN_BOXES = {"MODEL.RPN.FORCE_BOXES": True, "MODEL.ROI_BOX_HEAD.FORCE_BOXES": True}
STAGE_5 = "roi_heads.box.feature_extractor.head.layer4"


@pytest.fixture
def image():
    return 60 * torch.randn(3, 70, 96)


def described(model, image):
    (found,) = model.with_settings(GIVEN_BOXES)(image, [BoxList(BOXES, (96, 70))])
    return found.get_field("box_features")


@torch.no_grad()
def answers(model, image):
    """The regions' features, and the proposal network's output on a fixed map."""
    cells = torch.rand(1, 16, 5, 6, generator=torch.Generator().manual_seed(0))
    return described(model, image), *model.rpn.head(cells)


def assert_same(found, expected):
    for pair in zip(found, expected, strict=True):
        torch.testing.assert_close(*pair, atol=1e-4 * pair[1].abs().max().item(), rtol=0)


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_freezing_changes_no_weight_and_is_undone(precision, image):
    model = random_detector()
    before, expected = copy.deepcopy(model), answers(model, image)
    frozen = answers(vitfast.freeze(model.train(), precision=precision), image)
    assert not precision or not torch.equal(frozen[0], expected[0])
    assert torch.cosine_similarity(frozen[0], expected[0]).min() > 0.999
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert vitfast.unfreeze(model).training
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]
    torch.testing.assert_close(answers(model.eval(), image), expected, atol=0, rtol=0)


def replace(path, make):
    return lambda model: model.set_submodule(path, make())


CHANGES = {
    "one channel, through data": lambda model: model.backbone.body.layer2[1].conv2.weight.data[1].zero_(),
    "a norm, through numpy": lambda model: model.backbone.body.stem.bn1.running_var.numpy().fill(3),
    "a new buffer": lambda model: setattr(model.backbone.body.stem.bn1, "bias", torch.ones(8)),
    "stage 5": lambda model: model.get_submodule(STAGE_5)[0].downsample[0].weight.data.mul_(2),
    "the proposals' bias": lambda model: model.rpn.head.conv.bias.data.add_(1),
    "other weights": lambda model: model.load_state_dict(random_detector(seed=1).state_dict()),
    "assigned weights": lambda model: model.load_state_dict(
        random_detector(seed=1).state_dict(), assign=True
    ),
    "a hook": lambda model: model.backbone.body.layer3.register_forward_hook(lambda *given: given[2] / 2),
    "a hook on a norm": lambda model: model.get_submodule(STAGE_5)[1].bn2.register_forward_hook(
        lambda *x: -x[2]
    ),
    "a block less": lambda model: model.backbone.body.layer3.pop(3),
    "a wider opener": replace(f"{STAGE_5}.0.conv1", lambda: nn.Conv2d(16, 32, 3, padding=1, bias=False)),
    "a bias": replace("backbone.body.layer1.1.conv1", lambda: nn.Conv2d(4, 4, 1)),
    "an oblong kernel": replace("rpn.head.conv", lambda: nn.Conv2d(16, 16, (1, 3), padding=(0, 1))),
    "mirrored edges": lambda model: setattr(model.backbone.body.layer3[5].conv2, "padding_mode", "reflect"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_freezing_counts(change, image):
    frozen, watched = vitfast.freeze(random_detector()), random_detector()
    before = answers(frozen, image)
    for model in (frozen, watched):
        torch.manual_seed(1)
        CHANGES[change](model)
    for module in watched.modules():  # so that each is called as it is, with nothing folded
        module.register_forward_hook(lambda *_: None)
    assert_same(after := answers(frozen, image), answers(watched, image))
    assert not all(map(torch.equal, before, after))


def test_gradients_reach_the_picture(image):
    models = vitfast.freeze(random_detector()), random_detector()
    assert_same(*(torch.autograd.grad(described(x, image.requires_grad_()).sum(), image) for x in models))


def test_a_pickle_holds_the_weights_once(image):
    def pickled(model):
        torch.save(model, file := io.BytesIO())
        return file.getvalue()

    model = random_detector({"MODEL.RESNETS.RES2_OUT_CHANNELS": 32, "MODEL.RESNETS.WIDTH_PER_GROUP": 16})
    plain = len(pickled(model))
    expected = described(vitfast.freeze(model), image)
    assert len(stored := pickled(model)) < 1.05 * plain
    assert torch.equal(described(torch.load(io.BytesIO(stored), weights_only=False), image), expected)


def test_frozen_detectors_of_an_earlier_release_load():
    with lzma.open(Path(__file__).parents[1] / "data/1267b79/frozen_detectors.pt.xz") as file:
        stored = torch.load(io.BytesIO(file.read()), weights_only=False)
    for precision, tolerance in {"float32": 1e-4, "bfloat16": 0.05}.items():
        model, boxes, features = stored[precision]
        (found,) = model(stored["image"])
        torch.testing.assert_close(found.bbox, boxes, atol=tolerance, rtol=0)
        torch.testing.assert_close(found.get_field("box_features"), features, atol=tolerance, rtol=0)
    extractor, regions = stored["extractor"]
    torch.testing.assert_close(extractor(Image.new("RGB", (40, 30), "teal")).features, regions.features)


def test_an_extractor_in_float16():
    picture, model = Image.effect_mandelbrot((96, 70), (-2, -1, 1, 1), 50), random_detector()
    half, full = (RegionExtractor(model, dtype=x)(picture, BOXES).features for x in (torch.half, torch.float))
    assert not torch.equal(half, full)
    torch.testing.assert_close(half, full, atol=0.01, rtol=0)
