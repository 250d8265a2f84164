import copy

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import vitfast
from benchmarks.plain_detector import PlainDetector
from tests.support.detectors import random_detector
from vitfast.vinvl import BoxList, _filters, _heads, _layers, load_config
from vitfast.vinvl._inputs import resized
from vitfast.vinvl._losses import sample
from vitfast.vinvl._roi_align import RegionGrid

GIVEN_BOXES = {"MODEL.RPN.FORCE_BOXES": True, "MODEL.ROI_BOX_HEAD.FORCE_BOXES": True}
SIZE = (96, 70)
BOXES = [[3.0, 4.5, 60.0, 50.0], [40.0, 10.0, 95.0, 69.0], [-50.0, -40.0, 30.0, 130.0]]


@pytest.fixture
def image():
    return 60 * torch.randn(3, *SIZE[::-1])


def target(boxes=BOXES[:2]):
    result = BoxList(boxes, SIZE)
    result.add_field("labels", torch.arange(1, len(boxes) + 1))
    result.add_field("attributes", torch.tensor([[3, 4, 0]]).expand(len(boxes), -1))
    return result


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance * expected.abs().max().item(), rtol=0)


@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 30), st.integers(1, 14), st.integers(0, 3))
def test_roi_align_equals_torchvisions(seed, height, width, bins, samples):
    torch.manual_seed(seed)
    features = torch.randn(2, 3, height, width, requires_grad=True)
    low = torch.rand(9, 2) * torch.tensor([width + 4, height + 4]) - 3  # some lie off the map
    boxes, images = torch.cat([low, low + torch.rand(9, 2) ** 2 * 40 - 1], 1), torch.randint(2, (9,))
    expected = torchvision.ops.roi_align(features, torch.cat([images[:, None], boxes], 1), bins, 1, samples)
    grid = RegionGrid(boxes, images, (height, width), bins, samples)
    found, upstream = grid.pool(features), torch.randn_like(expected)
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=0)
    assert_close(*(torch.autograd.grad(out, features, upstream)[0] for out in (found, expected)))
    torch.testing.assert_close(grid.pool(features, slice(2, 5), 2), found[2:5, :, ::2, ::2])


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"MODEL.RESNETS.STRIDE_IN_1X1": True, "MODEL.RESNETS.NUM_GROUPS": 1},
        {"MODEL.RESNETS.RES5_DILATION": 2, "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7},
        {"MODEL.BACKBONE.CONV_BODY": "R-101-C4", "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2},
    ],
)
@torch.no_grad()
def test_equals_the_network_run_layer_by_layer(overrides, image, monkeypatch):
    monkeypatch.setitem(_heads._CHUNK_VALUES, "cpu", 2**15)
    monkeypatch.setattr(_layers, "_MOST_CONVOLVED_WEIGHTS", 32)
    model = random_detector(overrides)
    expected = PlainDetector(model.cfg, model.state_dict())(image)
    frozen = vitfast.freeze(copy.deepcopy(model))
    reloaded = copy.deepcopy(frozen)
    reloaded.load_state_dict(model.state_dict())
    from_frozen = random_detector(overrides, seed=1)
    from_frozen.load_state_dict(frozen.state_dict())
    for candidate in (model, frozen, reloaded, from_frozen):
        (found,) = candidate(image)
        for name, values in expected.items():
            assert_close(found.bbox if name == "boxes" else found.get_field(name), values)


def test_gradients_equal_those_of_the_network_run_layer_by_layer(image):
    model, boxes, upstream = random_detector(), torch.tensor(BOXES), torch.randn(3, 32)
    plain = PlainDetector(model.cfg, model.state_dict(keep_vars=True))
    params = [param for name, param in model.named_parameters() if param.requires_grad and "layer" in name]
    found = model.roi_heads.box.feature_extractor(model.backbone(image[None]), [boxes])
    expected = plain.regions(plain.backbone(image[None]), boxes)
    for pair in zip(*(torch.autograd.grad(out, params, upstream) for out in (found, expected)), strict=True):
        assert_close(*pair)


def test_a_strided_shortcut_with_few_channels_survives_backward():
    block = random_detector().backbone.body.layer2[0]
    x = torch.randn(2, 4, 18, 24).contiguous(memory_format=torch.channels_last)
    wide = copy.deepcopy(block).double()
    for _ in range(20):  # oneDNN's overrun crashes within a few calls
        block(x).sum().backward(), wide(x.double()).sum().backward()
    assert_close(block.downsample[0].weight.grad, wide.downsample[0].weight.grad.float())


@torch.no_grad()
def test_given_boxes_may_leave_the_image(image):
    model = random_detector(GIVEN_BOXES)
    plain = PlainDetector(model.cfg, model.state_dict())
    found, nothing = model([image, image], [BoxList(BOXES, SIZE), BoxList([], SIZE)])
    assert_close(
        found.get_field("box_features"), plain.regions(plain.backbone(image[None]), torch.tensor(BOXES))
    )
    assert found.bbox.tolist() == [*BOXES[:2], [0, 0, 30, 69]]
    assert nothing.get_field("box_features").shape == (0, 32)
    assert model(image, [BoxList([], SIZE)])[0].get_field("attr_scores").shape == (0, 16)


@pytest.mark.parametrize("way", ["frozen", "cast", "autocast"])
@torch.no_grad()
def test_bfloat16_keeps_boxes_in_float32(way, image, monkeypatch):
    monkeypatch.setattr(_layers, "_MOST_CONVOLVED_WEIGHTS", 32)
    model = random_detector({"MODEL.RPN.ANCHOR_SIZES": (32, 1000)})
    low = copy.deepcopy(model)
    if way != "autocast":
        low = vitfast.freeze(low, precision="bfloat16") if way == "frozen" else low.bfloat16()
    with torch.autocast("cpu", enabled=way == "autocast"):
        (found,) = low(image)
    assert torch.equal(low.rpn.anchor_generator(2, 2), model.rpn.anchor_generator(2, 2))
    assert not torch.equal(found.bbox, found.bbox.bfloat16().float())
    expected = model.roi_heads.box.feature_extractor(model.backbone(image[None]), [found.bbox])
    assert_close(found.get_field("box_features"), expected, 0.03)


@pytest.mark.parametrize("part", ["", "layer4.1", "layer4.0.conv1", "layer4.0.downsample", "layer4.2.bn3"])
@torch.no_grad()
def test_a_hooked_module_is_called_on_the_regions(part, image):
    model, seen = random_detector(), []
    (expected,) = model(image)
    module = model.roi_heads.box.feature_extractor.head.get_submodule(part)
    module.register_forward_hook(lambda module, inputs, output: seen.append(len(inputs[0])))
    assert_close(model(image)[0].get_field("box_features"), expected.get_field("box_features"))
    assert len(seen) == 1  # the attributes reuse it
    assert seen[0] > 1


@pytest.mark.parametrize("shared", [False, True])
@torch.no_grad()
def test_mode_2_returns_the_regressed_box_of_the_best_class(shared, image):
    model = random_detector({"TEST.IGNORE_BOX_REGRESSION": False, "MODEL.CLS_AGNOSTIC_BBOX_REG": shared})
    (found,) = model(image)
    model.cfg.MODEL.ROI_HEADS.update(NMS_FILTER=0, NMS=1.0, SCORE_THRESH=0.0, DETECTIONS_PER_IMG=1000)
    (everything,) = model(image)
    same = found.get_field("labels")[:, None] == everything.get_field("labels")
    same &= (found.bbox[:, None] == everything.bbox).all(2)
    assert same.any(1).all()
    rows = same.int().argmax(1)
    assert torch.equal(found.get_field("scores"), everything.get_field("scores")[rows])
    assert_close(found.get_field("attr_scores"), everything.get_field("attr_scores")[rows])
    assert torchvision.ops.box_iou(found.bbox, found.bbox).triu(1).max() <= 0.5


@pytest.mark.parametrize("mode", [0, 1, 2])
@torch.no_grad()
def test_no_proposals_and_a_single_pixel(mode, image):
    model = random_detector({"MODEL.ROI_HEADS.NMS_FILTER": mode})
    assert model(image[:, :1, :1])[0].bbox.unique().tolist() == [0]
    model.cfg.MODEL.RPN.MIN_SIZE = 500
    assert [len(found) for found in model(torch.stack([image, image]))] == [0, 0]


def test_the_attribute_cap_counts_zeros_as_the_original_does():
    cap = "MODEL.ROI_ATTRIBUTE_HEAD.MAX_NUM_ATTR_PER_IMG"
    logits = torch.tensor([[1.0, 2, 3, 4], [4, 3.5, 2, 0.5]]).log()
    scores, labels = _filters.top_attributes(load_config(None, {cap: 2}), logits)
    assert labels[scores > 0].tolist() == [3, 2, 1, 1, 2]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"MODEL.CLS_AGNOSTIC_BBOX_REG": True, "MODEL.ROI_ATTRIBUTE_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": False},
    ],
)
def test_training_reaches_every_free_weight_and_takes_images_with_no_boxes(overrides, image):
    model = random_detector(overrides | {"MODEL.RPN.STRADDLE_THRESH": -1}).train()
    with torch.autocast("cpu"):
        losses = model([image, image], [target(), target([])])
    assert [loss.dtype for loss in losses.values()] == [torch.float32] * 5
    sum(losses.values()).backward()
    assert all(param.grad.abs().sum() > 0 for param in model.parameters() if param.requires_grad)
    losses = model(image, [target([])])
    assert [name for name, loss in losses.items() if loss != 0] == ["loss_classifier", "loss_objectness"]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_a_gpu_gives_the_cpus_answers(mode, image):
    everything = {f"MODEL.{part}.BATCH_SIZE_PER_IMAGE": 10**5 for part in ("RPN", "ROI_HEADS")}
    model = random_detector(
        everything | {"MODEL.ROI_HEADS.NMS_FILTER": mode, "TEST.IGNORE_BOX_REGRESSION": False}
    )
    results = []
    for twin in (model, copy.deepcopy(model).cuda()):
        losses = twin.train()([image, image], [target(), target([])])
        sum(losses.values()).backward()
        found = vitfast.freeze(twin)(image)[0]
        fields = [found.get_field(name).sum(0) for name in ("scores", "box_features", "attr_scores")]
        results.append([*losses.values(), twin.rpn.head.conv.bias.grad, found.bbox.sum(0), *fields])
    for expected, found in zip(*results, strict=True):
        assert_close(found.cpu(), expected, 1e-3)


def test_sampling_keeps_its_quotas():
    heads = load_config(None, {"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 10}).MODEL.ROI_HEADS
    truth, far = torch.tensor([[0.0, 0, 9, 9]]), torch.tensor([[50.0, 50, 59, 59]])
    for hits, positives in [(20, 5), (2, 2)]:
        rows, truths = sample(heads, torch.cat([truth.expand(hits, 4), far.expand(20, 4)]), truth)
        assert len(rows.unique()) == 10
        assert len(truths) == positives
        assert (rows < hits).tolist() == [True] * positives + [False] * (10 - positives)


@pytest.mark.parametrize(
    "layer", ["rpn.head.bbox_pred", "roi_heads.box.predictor.bbox_pred", "attribute.predictor.attr_score"]
)
@torch.no_grad()
def test_no_output_may_be_nan(layer, image):
    model = random_detector({"TEST.IGNORE_BOX_REGRESSION": False})
    model.get_submodule(layer).bias[-1] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        model(image)


def test_mistakes_are_named(image):
    model = random_detector()
    with pytest.raises(TypeError, match="float tensors"):
        model(image.byte())
    with pytest.raises(ValueError, match=r"\(3, H, W\)"):
        model(image.permute(1, 2, 0))
    with pytest.raises(ValueError, match="not finite"):
        model(image * torch.nan)
    model.train()
    for targets, message in [
        (None, "training needs targets"),
        ([target().resize((50, 50))], "use resize"),
        ([BoxList(BOXES, SIZE)], "field 'labels'"),
        ([target(BOXES * 3)], "labels outside 1 to 6"),
        ([target([[9, 9, 2, 20]])], "comes before"),
        ([target([[0, 0, 1e9, 20]])], "far outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(image, targets)


@pytest.mark.parametrize(
    ("size", "expected"),
    [((640, 480), (800, 600)), ((300, 900), (333, 999)), ((50, 50), (600, 600)), ((9000, 2), (1000, 1))],
)
def test_resizing(size, expected):
    assert resized(size, 600, 1000) == expected


def test_box_lists():
    boxes = target()
    assert boxes.convert("xywh").bbox[0].tolist() == [3, 4.5, 58, 46.5]
    assert torch.equal(boxes.convert("xywh").convert("xyxy").bbox, boxes.bbox)
    second = boxes.resize((48, 140)).to("cpu")[torch.tensor([1])]
    assert (second.bbox.tolist(), second.get_field("labels").tolist()) == ([[20, 20, 47.5, 138]], [2])
