"""A frozen detector gives the answers of its modules, whatever is done to them, and `unfreeze` undoes all."""

import copy
import gc
import io
import lzma
import weakref
from pathlib import Path
from unittest import mock

import pytest
import skimage.data
import torch
from PIL import Image
from torch import nn

import vitfast
from tests.support.detectors import random_detector
from vitfast import ops
from vitfast.vinvl import BoxList, LabelMap, RegionExtractor, load_config
from vitfast.vinvl._inputs import prepare
from vitfast.vinvl._layers import FrozenBatchNorm2d
from vitfast.vinvl._resnet import Bottleneck
from vitfast.vinvl._start import from_imagenet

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


@pytest.mark.parametrize("precision", [None, "float32", "bfloat16", "int8"])
def test_freezing_changes_no_weight_and_is_undone(precision, image):
    model = random_detector()
    before, expected = copy.deepcopy(model), answers(model, image)
    frozen = answers(vitfast.freeze(model.train(), precision=precision), image)
    assert torch.allclose(frozen[0], expected[0], atol=1e-5) == (precision in (None, "float32"))
    assert torch.cosine_similarity(frozen[0], expected[0]).min() > 0.999
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert vitfast.unfreeze(model).training
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]
    torch.testing.assert_close(answers(model.eval(), image), expected, atol=0, rtol=0)


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_int8_on_published_weights():
    settings = {"INPUT.MIN_SIZE_TEST": 192, "MODEL.ATTRIBUTE_ON": False}
    model = from_imagenet("timm/resnet50.a1_in1k", load_config(), settings, LabelMap({1: "thing"}, {}))
    image, features = prepare(model.cfg, Image.fromarray(skimage.data.astronaut())), []
    for precision in ("float32", "int8"):
        vitfast.freeze(model, precision=precision)
        features.append(model.roi_heads.box.feature_extractor(model.backbone(image[None]), [2 * BOXES]))
    assert 0.995 < torch.cosine_similarity(*features).mean() < 0.99999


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
    "a hook on the backbone": lambda model: model.backbone.register_forward_hook(lambda *given: given[2] / 2),
    "a patched block": lambda model: setattr(model.backbone.body.layer3[2], "forward", lambda x: x / 2),
    "a longer shortcut": lambda model: model.backbone.body.layer2[0].downsample.append(nn.Tanh()),
    "a dilation": lambda model: vars(model.backbone.body.layer3[1].conv2).update(
        padding=(2, 2), dilation=(2, 2)
    ),
    "other bins": lambda model: setattr(model.roi_heads.box.feature_extractor, "bins", 6),
    "a block less": lambda model: model.backbone.body.layer3.pop(3),
    "a lone shortcut": replace(f"{STAGE_5}.0.downsample", lambda: nn.Conv2d(16, 32, 1, stride=2)),
    "a wider opener": replace(f"{STAGE_5}.0.conv1", lambda: nn.Conv2d(16, 32, 3, padding=1, bias=False)),
    "a bias": replace("backbone.body.layer1.1.conv1", lambda: nn.Conv2d(4, 4, 1)),
    "an oblong kernel": replace("rpn.head.conv", lambda: nn.Conv2d(16, 16, (1, 3), padding=(0, 1))),
    "mirrored edges": lambda model: setattr(model.backbone.body.layer3[5].conv2, "padding_mode", "reflect"),
}


@pytest.mark.filterwarnings("ignore:vitfast. the detector's .* runs on torch")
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


@pytest.mark.filterwarnings("ignore:vitfast. the detector's .* runs on torch")
@pytest.mark.parametrize("kind", [Bottleneck, FrozenBatchNorm2d, nn.Conv2d])
def test_a_patched_class_is_called(kind, image, monkeypatch):
    frozen, forward = vitfast.freeze(random_detector()), kind.forward
    before = answers(frozen, image)
    monkeypatch.setattr(kind, "forward", lambda module, x: 0.9 * forward(module, x))
    assert_same(after := answers(frozen, image), answers(random_detector(), image))
    assert not torch.allclose(before[0], after[0], rtol=0.01)


def test_freeze_packs_at_once_and_a_picture_takes_five_native_calls(image):
    model, real = vitfast.freeze(random_detector()), ops.NativeProgram.__call__
    with (
        mock.patch.object(ops.PackedKernel, "__init__", side_effect=AssertionError),
        mock.patch.object(ops.NativeProgram, "__call__", autospec=True, side_effect=real) as call,
    ):
        model(image)
    assert call.call_count == 5  # the backbone, the proposals, stage 5's two openers and the rest of it


def test_explain_and_a_warning_name_what_runs_on_torch(image):
    model = random_detector()
    assert vitfast.explain(model).count("torch's convolutions, because the model is not frozen") == 3
    assert vitfast.explain(vitfast.freeze(model, precision="int8")).count("a native program, in int8") == 3
    model.backbone.body.layer2[1].bn2.register_forward_hook(lambda *_: None)
    assert vitfast.explain(model).splitlines()[:4] == [
        "backbone: Backbone",
        "  body.stem to body.layer2.0: a native program, in int8",
        "  body.layer2.1: torch's convolutions, because its `bn2` is hooked",
        "  body.layer2.2 to body.layer3.5: a native program, in int8",
    ]
    with pytest.warns(vitfast.FallbackWarning, match="body.layer2.1 runs on torch, because its `bn2` is"):
        model(image)
    assert "slowed" not in vitfast.explain(model)
    view = model.rpn.head.conv.weight.data[0]
    assert "slowed by comparing 1 of them" in vitfast.explain(model), view


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_map_has_the_dtype_of_the_weights_or_of_autocast(dtype, image):
    model = vitfast.freeze(random_detector())
    expected = model.backbone(image[None])
    with torch.autocast("cpu"):
        assert model.backbone(image[None]).dtype == torch.bfloat16
    torch.testing.assert_close(
        model.to(dtype).backbone(image[None]), expected.to(dtype), atol=0.03, rtol=0.03
    )


def test_a_weight_that_is_not_finite_is_not_hidden_by_zeros(image):
    model = vitfast.freeze(random_detector({"MODEL.RESNETS.WIDTH_PER_GROUP": 16}))
    block = model.backbone.body.layer3[1]
    block.bn2.bias[3], block.conv3.weight.data[:, 3] = -1e6, torch.nan
    with pytest.raises(ValueError, match="not finite"):
        model(image)


@pytest.mark.filterwarnings("ignore:vitfast. the detector's .* runs on torch")
def test_gradients_reach_what_a_hook_adds(image):
    model, gain = vitfast.freeze(random_detector()), torch.ones((), requires_grad=True)
    model.backbone.body.layer1.register_forward_hook(lambda *given: given[2] * gain)
    assert torch.autograd.grad(described(model, image).sum(), gain)[0] != 0


def test_a_frozen_detector_is_freed_at_once(image):
    model = vitfast.freeze(random_detector())
    model(image)
    weight = weakref.ref(model.backbone.body.layer3[0].conv1)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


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
        assert vitfast.explain(model).count(f"a native program, in {precision}") == 3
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
