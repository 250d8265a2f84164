"""Non-maximum suppression."""

from functools import partial

import pytest
import torch
import torchvision

import vitfast
from benchmarks.rows import cpu, gpu
from vitfast import ops
from vitfast._bench.measure import assert_agree
from vitfast.ops._nms.samples import clustered_boxes, scattered_boxes


def scored(boxes):
    """No two scores are equal, because the peers order ties in their own ways."""
    return boxes, (1 + torch.randperm(len(boxes))) / (1 + len(boxes))


def beside_torchvision(race, name, ours, theirs, inputs, reach):
    """The answer to equal is that of torchvision's CPU kernel: its CUDA kernel rounds differently."""
    placed = [tensor.to(race.device) for tensor in inputs]
    race(
        name,
        partial(ours, *placed),
        {"torchvision": partial(theirs, *placed)},
        reach=reach,
        check=lambda: torch.testing.assert_close(
            ours(*placed), theirs(*inputs), atol=0, rtol=0, check_device=False
        ),
    )


@pytest.mark.parametrize(
    ("count", "quota", "reach"),
    [
        cpu(300, None, 8),
        cpu(6000, None, 150),
        cpu(6000, 300, 600),
        cpu(1000, None, None),
        cpu(20_000, None, None),
        gpu(10, None, None),
        gpu(300, None, None),
        gpu(6000, None, None),
        gpu(60_000, None, None),
    ],
)
def test_one_image(race, tiny, count, quota, reach):
    beside_torchvision(
        race,
        f"{count:,} clustered boxes, IoU 0.7{f', stopping at {quota}' if quota else ''}",
        lambda boxes, scores: ops.nms(boxes, scores, 0.7, max_output=quota),
        lambda boxes, scores: torchvision.ops.nms(boxes, scores, 0.7)[:quota],
        scored(clustered_boxes(40 if tiny else count)),
        reach,
    )


@pytest.mark.parametrize(("images", "reach"), [cpu(4, None), gpu(1, 2), gpu(16, 10)])
def test_batch(race, tiny, images, reach):
    count, quota = (40, 5) if tiny else (6000, 300)

    def one_by_one(*batch):
        return torch.stack([torchvision.ops.nms(*image, 0.7)[:quota] for image in zip(*batch, strict=True)])

    beside_torchvision(
        race,
        f"Batch {images} of 6,000 boxes, each stopping at 300",
        lambda boxes, scores: ops.nms_padded(boxes, scores, 0.7, quota)[0],
        one_by_one,
        [torch.stack(x) for x in zip(*(scored(clustered_boxes(count)) for _ in range(images)), strict=True)],
        reach,
    )


@pytest.mark.parametrize(("shared", "reach"), [cpu(True, 45), cpu(False, None), gpu(True, None)])
def test_detector_filter(race, tiny, shared, reach):
    """Filter mode 1: each proposal takes its best class among those in which it survived."""
    count, classes = (20, 5) if tiny else (300, 1594)
    boxes = clustered_boxes(count)
    boxes = boxes if shared else boxes[:, None] + 5 * torch.randn(count, classes, 4)

    def ours(boxes, scores):
        return (scores * ops.multiclass_nms(boxes, scores, 0.3)).max(dim=1)

    def a_call_per_class(boxes, scores):
        survived = torch.zeros_like(scores)
        for c in range(classes):
            survived[torchvision.ops.nms(boxes if shared else boxes[:, c], scores[:, c], 0.3), c] = 1
        return (scores * survived).max(dim=1)

    beside_torchvision(
        race,
        f"Detector filter mode 1, 300 boxes x 1594 classes{'' if shared else ', a box per class'}",
        ours,
        a_call_per_class,
        [boxes, torch.randn(count, classes + 1).softmax(dim=1)[:, 1:]],
        reach,
    )


@pytest.mark.cpu_row
@pytest.mark.parametrize(("layout", "count", "reach"), [("clustered", 6000, None), ("scattered", 100_000, 7)])
def test_beside_an_r_tree(race, tiny, layout, count, reach):
    lsnms = pytest.importorskip("lsnms", reason="needs lsnms: pip install '.[bench]'")
    draw, threshold = (clustered_boxes, 0.7) if layout == "clustered" else (scattered_boxes, 0.5)
    corners = draw(40 if tiny else count).view(-1, 2, 2).sort(dim=1).values  # lsnms refuses inverted boxes
    boxes, scores = scored(corners.view(-1, 4))
    race(
        f"{count:,} {layout} boxes, IoU {threshold}, beside an R-tree",
        lambda: ops.nms(boxes, scores, threshold),
        {"lsnms": lambda: torch.as_tensor(lsnms.nms(boxes.numpy(), scores.numpy(), threshold)).long()},
        reach=reach,
    )


@pytest.mark.cpu_row
def test_growth(race, tiny):
    """A ratio of 1 is linear time. Above 0.5, ten times the boxes take under 20 times as long."""
    few, many = (scored(scattered_boxes((10 if tiny else 100_000) * times)) for times in (1, 10))

    def check():
        with vitfast.backend("reference"):
            first = ops.nms(*many, 0.5, max_output=10)
        assert_agree(ops.nms(*many, 0.5)[:10], first)

    race(
        "1,000,000 scattered boxes, IoU 0.5, beside linear growth",
        lambda: ops.nms(*many, 0.5),
        {"vitfast on 100,000, ten times": lambda: [ops.nms(*few, 0.5) for _ in range(10)]},
        reach=0.5,
        check=check,
    )
