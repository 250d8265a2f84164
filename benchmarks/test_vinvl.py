"""The VinVL detector.

The weights are random, which changes no time. The number of regions returned is fixed, since the peer's time
depends on it.
"""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain_detector import PlainDetector
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, gpu, readme, skip_emulated_bf16
from tests.support.detectors import NARROW, random_detector
from vitfast._bench.measure import assert_agree
from vitfast.vinvl import AttrRCNN
from vitfast.vinvl._model import freeze_detector

REGIONS = 50  # as many as OSCAR+ reads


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


@pytest.mark.parametrize(
    ("dtype", "reach"), [readme(cpu(F32, 0.82)), cpu(BF16, None), gpu(F32, None), gpu(BF16, None)]
)
def test_extraction(race, tiny, dtype, reach):
    """`reach` is a share of the multiply-add rate."""
    skip_emulated_bf16(dtype, race.device, tiny)
    counts = dict.fromkeys(
        ("MODEL.ROI_HEADS.MIN_DETECTIONS_PER_IMG", "MODEL.ROI_HEADS.DETECTIONS_PER_IMG"), REGIONS
    )
    model = random_detector(counts, NARROW if tiny else {}).to(race.device)
    image = 60 * torch.randn((3, 64, 96) if tiny else (3, 600, 800), device=race.device)
    plain, ours, last = (
        PlainDetector(model.cfg, model.state_dict()),
        freeze_detector(copy.deepcopy(model), dtype, None),
        {},
    )

    @torch.inference_mode()
    def run_ours():
        last["ours"] = ours(image)[0]

    @torch.inference_mode()
    def run_plain():
        last["plain"] = plain(image)

    @torch.inference_mode()
    def check():
        """Rounding may reorder close scores, so compare the features of the peer's own boxes."""
        expected = last["plain"]
        found = ours.roi_heads.box.feature_extractor(ours.backbone(image[None]), [expected["boxes"]])
        rounded = dtype if race.device == "cpu" else BF16  # cuDNN uses TF32
        assert_agree(found.to(rounded), expected["box_features"].to(rounded))
        assert tiny or len(last["ours"]) == len(expected["boxes"]) == REGIONS
        if rounded == F32:
            distances = torch.cdist(last["ours"].bbox, expected["boxes"], float("inf"))
            assert (distances.amin(0) < 0.1).float().mean() > 0.9

    race(
        f"X152-C4 extraction, 600 x 800, 300 proposals, {REGIONS} regions, {SHORT_NAMES[dtype]}",
        run_ours,
        {"layer by layer, float32": run_plain},
        reach_of_floor=reach,
        headline="VinVL X152-C4, one 600 x 800 picture" if dtype == F32 else None,
        flops=(arithmetic(model.cfg, image), dtype),
        check=check,
    )
