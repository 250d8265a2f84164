"""The VinVL detector.

The X152's weights are random. Its time depends on them, since steps that only add zeros are left out, so
another row has the published weights of a ResNet-50, on a photo. The number of regions returned is fixed,
since the time of the plain peer depends on it.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import vitfast
from benchmarks import machine, samples
from benchmarks.openvino_detector import OpenVinoDetector
from benchmarks.plain_detector import PlainDetector
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, gpu, readme, skip_emulated_bf16
from tests.support.detectors import EXTRACTING, NARROW, random_detector
from vitfast._bench.measure import assert_agree
from vitfast.ops import extension
from vitfast.vinvl import AttrRCNN, LabelMap, load_config
from vitfast.vinvl._inputs import prepare
from vitfast.vinvl._start import from_imagenet

REGIONS = 50  # as many as OSCAR+ reads
COUNTS = {f"MODEL.ROI_HEADS.{name}_PER_IMG": REGIONS for name in ("MIN_DETECTIONS", "DETECTIONS")}
X152 = f"X152-C4 extraction, 600 x 800, 300 proposals, {REGIONS} regions"
OPENVINO = "OpenVINO, the convolutions alone"
PRECISIONS = {F32: "float32", BF16: "bfloat16"}


def arithmetic(cfg, image):
    """The FLOPs that remain after the exact savings, counted on shapes alone."""
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        model = AttrRCNN(cfg)
        features = model.backbone(torch.empty(1, *image.shape))
        model.rpn.head.conv(features)
        stage = model.roi_heads.box.feature_extractor.head.layer4
        first, count = stage[0].folded(), cfg.MODEL.RPN.POST_NMS_TOP_N_TEST
        branch, shortcut = (layer(features).shape[1] for layer in (stage[0].conv1, stage[0].downsample[0]))
        stage[1:](first.finish(torch.empty(count, branch, 14, 14), torch.empty(count, shortcut, 7, 7)))
    return counter.get_total_flops()


def x152(tiny, device="cpu"):
    image = 60 * torch.randn((3, 64, 96) if tiny else (3, 600, 800), device=device)
    return random_detector(COUNTS, NARROW if tiny else {}).to(device), image


def resnet_50(tiny):
    """The heads are random, so the proposals are anchors all over the picture."""
    if tiny:
        pytest.skip("it needs downloads")
    names = LabelMap(dict.fromkeys(range(1, 81), "thing"), {1: "trait"})
    return from_imagenet("timm/resnet50.a1_in1k", load_config(), EXTRACTING | COUNTS, names).eval()


def photos(model, count):
    return [prepare(model.cfg, photo.resize((800, 600))) for photo in samples.photos(count)]


def extraction(model, image):
    return torch.inference_mode()(lambda: model(image)[0])


@torch.inference_mode()
def features_of(model, image, boxes):
    return model.roi_heads.box.feature_extractor(model.backbone(image[None]), [boxes])


@torch.inference_mode()
def check_openvino(peer, model, image, dtype):
    ours = model.backbone(image[None]), peer.expected_means
    for found, expected in zip(peer.results(), ours, strict=True):
        assert F.cosine_similarity(found.flatten(), expected.flatten(), 0) > 0.99
        assert dtype == BF16 or (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("dtype", "reach"), [readme(cpu(F32, 1.15)), cpu(BF16, 1.15), gpu(F32, None), gpu(BF16, None)]
)
def test_extraction(race, record, tiny, dtype, reach):
    skip_emulated_bf16(dtype, race.device, tiny)
    model, image = x152(tiny, race.device)
    plain, last = PlainDetector(model.cfg, model.state_dict(keep_vars=True)), {}
    run_plain = torch.inference_mode()(lambda: last.update(plain(image)))
    peers = {"layer by layer, float32": run_plain} if dtype == F32 or not reach else {}
    if reach:
        peers[OPENVINO] = OpenVinoDetector(model, image, PRECISIONS[dtype])
    ours = extraction(vitfast.freeze(model, precision=PRECISIONS[dtype]), image)

    def check():
        """Rounding may reorder close scores, so compare the features of the plain peer's own boxes."""
        if reach:
            check_openvino(peers[OPENVINO], model, image, dtype)
        if not last:
            run_plain()
        found, rounded = ours(), dtype if race.device == "cpu" else BF16  # cuDNN uses TF32
        assert_agree(features_of(model, image, last["boxes"]).to(rounded), last["box_features"].to(rounded))
        assert tiny or len(found) == len(last["boxes"]) == REGIONS
        if rounded == F32:
            assert (torch.cdist(found.bbox, last["boxes"], float("inf")).amin(0) < 0.1).float().mean() > 0.9

    race(
        f"{X152}, {SHORT_NAMES[dtype]}",
        ours,
        peers,
        reach=reach,
        reach_of_floor=0.82 if reach and dtype == F32 else None,
        headline="VinVL X152-C4, one 600 x 800 picture" if dtype == F32 else None,
        flops=(arithmetic(model.cfg, image), dtype),
        check=check,
    )
    if reach:
        name = f"{X152}, {SHORT_NAMES[dtype]}: peak memory beside the weights"
        with ThreadPoolExecutor(1) as thread:  # a new one, which has no work buffer from an earlier call
            _, peak = machine.with_peak_memory(lambda: thread.submit(ours).result(), "cpu")
        record(name, peak / 2**20, "MB", at_most=310)


@pytest.mark.cpu_row
def test_int8(race, tiny):
    model, image = x152(tiny)
    narrow, exact = vitfast.freeze(copy.deepcopy(model), precision="int8"), vitfast.freeze(model)

    def check():
        boxes = extraction(exact, image)().bbox
        assert F.cosine_similarity(*(features_of(x, image, boxes) for x in (narrow, exact))).min() > 0.99

    has_dot_product = not extension().units()["int8"].startswith(("widened", "vpmaddubsw"))
    peers = {"vitfast, float32": extraction(exact, image)}
    race(
        f"{X152}, int8", extraction(narrow, image), peers, reach=2.2 if has_dot_product else None, check=check
    )


@pytest.mark.parametrize("dtype", [cpu(F32), cpu(BF16)])
def test_published_weights(race, tiny, dtype):
    skip_emulated_bf16(dtype, race.device, tiny)
    (image,) = photos(model := resnet_50(tiny), 1)
    peer = OpenVinoDetector(model, image, PRECISIONS[dtype])
    race(
        f"R50-C4 extraction with ImageNet's weights, a 600 x 800 photo, 300 proposals, {SHORT_NAMES[dtype]}",
        extraction(vitfast.freeze(model, precision=PRECISIONS[dtype]), image),
        {OPENVINO: peer},
        check=lambda: check_openvino(peer, model, image, dtype),
    )


@pytest.mark.cpu_row
def test_accuracy(record, tiny):
    model = vitfast.freeze(resnet_50(tiny))
    images = photos(model, 4)
    found = [extraction(model, image)() for image in images]
    expected = torch.cat([own.get_field("box_features") for own in found])
    for precision in ("bfloat16", "int8"):
        vitfast.freeze(model, precision=precision)
        features = torch.cat([features_of(model, x, own.bbox) for x, own in zip(images, found, strict=True)])
        name = (
            f"R50-C4 with ImageNet's weights, {precision}: mean cosine of {len(expected)} regions' features"
        )
        record(name, F.cosine_similarity(features, expected).mean().item(), at_least=0.995)
