import json

import pytest
import safetensors.torch
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import vitfast
from tests.support.golden import golden
from tests.support.targets import DTYPES, NATIVE_DEVICES
from vitfast import ops
from vitfast.ops._nms.conventions import CONVENTIONS
from vitfast.ops._nms.samples import clustered_boxes, scattered_boxes

INF, NAN = float("inf"), float("nan")
THRESHOLDS = st.sampled_from([0, 0.1, 0.25, 0.3, 1 / 3, 0.5, 0.7, 1]) | st.floats(0, 1)


@st.composite
def problems(draw, most=150):
    """Small whole numbers give tied scores, IoUs right on the threshold, and empty and inverted boxes."""
    torch.manual_seed(draw(st.integers(0, 2**32)))
    count = draw(st.integers(0, most))
    if draw(st.booleans()):
        boxes, scores = clustered_boxes(count, objects=3) - 400, torch.randn(count)
    else:
        corner = torch.randint(-3, 3, (count, 2))
        boxes = torch.cat([corner, corner + torch.randint(-1, 7, (count, 2))], dim=1).float()
        scores = torch.randint(-3, 3, (count,)).float()
    if draw(st.booleans()):
        spoil(boxes), spoil(scores)
    return boxes, scores


def spoil(tensor, share=0.05):
    odd = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0, 3e38, 1e-42])
    chosen = torch.rand(tensor.shape) < share
    tensor[chosen] = odd[torch.randint(len(odd), (int(chosen.sum()),))]


def run(target, function, *args, **kwargs):
    def moved(x):
        return x.to(target.device) if isinstance(x, torch.Tensor) else x

    result = function(*map(moved, args), **{name: moved(x) for name, x in kwargs.items()})
    return [x.tolist() for x in result] if isinstance(result, tuple) else result.tolist()


def by_torchvision(boxes, scores, threshold, valid=None):
    chosen = torch.arange(len(scores)) if valid is None else valid.nonzero()[:, 0]
    return chosen[torchvision.ops.nms(boxes[chosen].float(), scores[chosen].float(), threshold)].tolist()


@given(problem=problems(), threshold=THRESHOLDS, quota=st.integers(0, 30))
def test_equals_torchvision(exact_target, problem, threshold, quota):
    expected = by_torchvision(*problem, threshold)
    assert run(exact_target, ops.nms, *problem, threshold) == expected
    assert run(exact_target, ops.nms, *problem, threshold, max_output=quota) == expected[:quota]


@given(problem=problems(), threshold=THRESHOLDS, convention=st.sampled_from(CONVENTIONS[1:]))
def test_legacy_conventions_equal_the_reference(exact_target, problem, threshold, convention):
    with vitfast.backend("reference"):
        expected = ops.nms(*problem, threshold, convention=convention).tolist()
    assert run(exact_target, ops.nms, *problem, threshold, convention=convention) == expected


@given(problem=problems(), threshold=THRESHOLDS, dtype=st.sampled_from([torch.int64, torch.float32]))
def test_batched_equals_a_call_per_class(exact_target, problem, threshold, dtype):
    boxes, scores = problem
    names = torch.tensor([0, 1, -1, 2**32, 2**40]).to(dtype)
    idxs = names[torch.randint(len(names), scores.shape)]
    kept = {index for name in names for index in by_torchvision(boxes, scores, threshold, idxs == name)}
    expected = [index for index in scores.argsort(descending=True, stable=True).tolist() if index in kept]
    assert run(exact_target, ops.batched_nms, boxes, scores, idxs, threshold) == expected
    assert run(exact_target, ops.batched_nms, boxes, scores, idxs, threshold, max_output=5) == expected[:5]


@given(problem=problems(), threshold=THRESHOLDS, quota=st.integers(0, 60), masked=st.booleans())
def test_padded_equals_a_call_per_image(exact_target, problem, threshold, quota, masked):
    boxes, scores = (x[: len(x) // 3 * 3].unflatten(0, (-1, 3)).transpose(0, 1) for x in problem)
    valid = torch.rand(scores.shape) < torch.tensor([[0.0], [0.5], [1.0]]) if masked else None
    kept = [
        by_torchvision(boxes[i], scores[i], threshold, valid[i] if masked else None)[:quota] for i in range(3)
    ]
    indices, counts = run(exact_target, ops.nms_padded, boxes, scores, threshold, quota, valid=valid)
    assert counts == [len(row) for row in kept]
    assert indices == [row + [-1] * (quota - len(row)) for row in kept]


@given(
    problem=problems(most=100),
    threshold=THRESHOLDS,
    classes=st.integers(0, 5),
    shared=st.booleans(),
    masked=st.booleans(),
)
def test_multiclass_equals_a_call_per_class(exact_target, problem, threshold, classes, shared, masked):
    boxes, scores = problem
    picks = torch.rand(len(scores), classes).argsort(dim=0)
    boxes, scores = boxes if shared else boxes[picks.flip(0)], scores[picks]
    valid = scores > 0 if masked else torch.ones_like(scores, dtype=torch.bool)
    expected = torch.zeros_like(valid)
    for c in range(classes):
        expected[
            by_torchvision(boxes if shared else boxes[:, c], scores[:, c], threshold, valid[:, c]), c
        ] = True
    survived = run(
        exact_target, ops.multiclass_nms, boxes, scores, threshold, valid=valid if masked else None
    )
    assert survived == expected.tolist()


def test_many_classes_over_proposals(exact_target):
    boxes, scores = clustered_boxes(130, objects=5), torch.randn(130, 71).softmax(dim=1)[:, 1:]
    survived = torch.tensor(run(exact_target, ops.multiclass_nms, boxes, scores, 0.3))
    for column, flags in zip(scores.t(), survived.t(), strict=True):
        assert flags.nonzero()[:, 0].tolist() == sorted(by_torchvision(boxes, column, 0.3))


@pytest.fixture(scope="module", params=[0, 0.3])
def crowd(request):
    """So many survivors, of all sizes and with few or many neighbours, that the CPU kernel uses its tree."""
    torch.manual_seed(0)
    copies = scattered_boxes(400).repeat_interleave(torch.randint(2, 8, (400,)), dim=0) - 2000
    large, clusters = 30 * scattered_boxes(20) + 3000, clustered_boxes(500) - 900
    boxes = torch.cat([scattered_boxes(8000), copies + 2 * torch.randn(copies.shape), clusters, large])
    spoil(boxes, 0.002)
    scores = torch.rand(len(boxes)).half()
    expected = by_torchvision(boxes, scores, request.param)
    assert len(expected) > 4096
    return boxes, scores, request.param, expected


def test_many_survivors(native_target, crowd):
    *problem, expected = crowd
    assert run(native_target, ops.nms, *problem) == expected
    assert run(native_target, ops.nms, *problem, max_output=4200) == expected[:4200]


def test_many_survivors_with_legacy_sides(native_target):
    boxes, scores = (scattered_boxes(9000) / 8).round(), torch.rand(9000)
    expected = by_torchvision(boxes + torch.tensor([0, 0, 1, 1]), scores, 0.25)  # exact on whole numbers
    assert run(native_target, ops.nms, boxes, scores, 0.25, convention="legacy_cuda") == expected


@pytest.mark.parametrize(
    ("scale", "shift"), [(1, 0), (1, 2e7), (1e-24, 0)], ids=["usual", "coarse", "underflow"]
)
@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.9])
def test_overlaps_at_the_edge_of_a_search(native_target, threshold, scale, shift):
    """A narrow box at one end of a wide one has the farthest centre that its IoU allows."""
    count = 700  # enough survivors for the CPU kernel to sort them into strips
    left, top = 300 * torch.rand(count), 20.0 * torch.arange(count)
    width = 100 * (1 + torch.rand(count))
    cut = width * (1 - threshold) * (1 + 1e-3 * torch.randn(count))
    at_left = torch.rand(count) < 0.5
    wide = torch.stack([left, top, left + width, top + 10], dim=1)
    narrow = torch.stack([left + cut * ~at_left, top, left + width - cut * at_left, top + 10], dim=1)
    boxes = torch.cat([wide, narrow]) * scale + torch.tensor([shift, 0, shift, 0])
    scores = torch.rand(2 * count)
    assert run(native_target, ops.nms, boxes, scores, threshold) == by_torchvision(boxes, scores, threshold)


def test_golden(native_target):
    folder = golden("nms")
    tensors = safetensors.torch.load_file(folder / "io.safetensors")
    for call in json.loads((folder / "case.json").read_text())["calls"]:
        inputs = {name: tensors[key] for name, key in call["tensors"].items()}
        kept = run(native_target, ops.nms, **inputs, **call["kwargs"], convention=call["nms"])
        # The legacy operators returned the same boxes by rising index.
        kept = kept if call["nms"] == "torchvision" else sorted(kept)
        assert kept == tensors[call["outputs"][0]].tolist()


SQUARE = [0, 0, 10, 10]
CASES = {
    "nothing": ([], [], 0.5, "torchvision", []),
    "ties": ([SQUARE, [1, 0, 11, 10], SQUARE], [1, 1, 1], 0.5, "torchvision", [0]),
    "zeros of both signs tie": ([SQUARE] * 2, [-0.0, 0.0], 0.5, "torchvision", [0]),
    "at the threshold": ([[0, 0, 2, 1], [0, 0, 1, 1]], [2, 1], 0.5, "torchvision", [0, 1]),
    "float32 3/10 is above 0.3": ([[0, 0, 10, 1], [0, 0, 3, 1]], [2, 1], 0.3, "torchvision", [0]),
    "legacy_cuda at the threshold": ([[0, 0, 9, 0], [0, 0, 2, 0]], [2, 1], 0.3, "legacy_cuda", [0, 1]),
    "legacy_cpu at the threshold": ([[0, 0, 9, 0], [0, 0, 6, 0]], [2, 1], 0.7, "legacy_cpu", [0]),
    "legacy_cpu at zero": ([SQUARE, [50, 50, 60, 60]], [1, 2], 0, "legacy_cpu", [1]),
    "zero area": ([[5, 5, 5, 5]] * 2, [1, 2], 0.5, "torchvision", [1, 0]),
    "one legacy pixel": ([[5, 5, 5, 5]] * 2, [1, 2], 0.5, "legacy_cuda", [1]),
    "inverted": ([[10, 10, 0, 0], [10, 10, 0, 0], SQUARE], [3, 2, 1], 0.1, "torchvision", [0, 1, 2]),
    "NaN score": ([SQUARE] * 3, [INF, -NAN, NAN], 0.5, "torchvision", [1]),
    "NaN coordinate": ([[0, 0, 10, NAN], SQUARE, [NAN, 0, 10, 10]], [3, 2, 1], 0, "torchvision", [0, 1, 2]),
}


@pytest.mark.parametrize(
    ("boxes", "scores", "threshold", "convention", "expected"), CASES.values(), ids=CASES
)
def test_documented_cases(exact_target, boxes, scores, threshold, convention, expected):
    boxes, scores = torch.tensor(boxes).float().view(-1, 4), torch.tensor(scores).float()
    assert run(exact_target, ops.nms, boxes, scores, threshold, convention=convention) == expected


def test_classes_do_not_shift_coordinates(exact_target):
    far, scores = torch.tensor([[3500, 3500, 3508, 3508]] * 2).half(), torch.tensor([2.0, 1.0])
    assert run(exact_target, ops.batched_nms, far, scores, torch.tensor([20, 20]), 0.5) == [0]
    negative = torch.tensor([SQUARE, [-11.0, -11, -1, -1]])
    assert run(exact_target, ops.batched_nms, negative, scores, torch.tensor([0, 1]), 0.5) == [0, 1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_columns_of_a_table_under_autocast(exact_target, dtype):
    table = torch.cat([4 * clustered_boxes(200, objects=4), torch.rand(200, 1)], dim=1).to(dtype)
    expected = by_torchvision(table[:, :4], table[:, 4], 0.5)  # these areas overflow float16
    table = table.t().contiguous().t().to(exact_target.device).requires_grad_()
    with torch.autocast(exact_target.device):
        assert ops.nms(table[:, :4], table[:, 4], 0.5).tolist() == expected


def test_float64_keeps_its_precision_and_falls_back_aloud():
    boxes, scores = clustered_boxes(50, objects=2).double() + 1e10, 1 + torch.rand(50).double() * 1e-10
    with pytest.warns(vitfast.FallbackWarning, match="float64"):
        assert torch.equal(ops.nms(boxes, scores, 0.3), torchvision.ops.nms(boxes, scores, 0.3))


@pytest.mark.parametrize("device", NATIVE_DEVICES)
def test_compiles_into_one_graph(device):
    def detect(boxes, scores):
        return (
            ops.nms(boxes, scores[:, 0], 0.5, max_output=45),
            ops.batched_nms(boxes, scores[:, 0], scores.argmax(dim=1), 0.5),
            ops.nms_padded(boxes[None], scores.t()[:1], 0.5, 10, convention="legacy_cpu"),
            ops.multiclass_nms(boxes, scores, 0.3, valid=scores > 0.2),
        )

    compiled = torch.compile(detect, fullgraph=True, backend="aot_eager")
    for count in (40, 50):
        inputs = [x.to(device) for x in (clustered_boxes(count, objects=3), torch.rand(count, 3))]
        torch.testing.assert_close(compiled(*inputs), detect(*inputs))


B, S = torch.zeros(3, 4), torch.zeros(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.nms(B[:, :3], S, 0.5), ValueError, r"boxes must have shape \(N, 4\)"),
        (lambda: ops.nms(B.long(), S, 0.5), TypeError, "boxes must have dtype"),
        (lambda: ops.nms(B.numpy(), S, 0.5), TypeError, "boxes must be a tensor"),
        (lambda: ops.nms(B, S[:2], 0.5), ValueError, "scores must have shape"),
        (lambda: ops.nms(B, S.to("meta"), 0.5), ValueError, "scores is on device meta"),
        (lambda: ops.nms(B, S, 50), ValueError, "iou_threshold"),
        (lambda: ops.nms(B, S, NAN), ValueError, "iou_threshold"),
        (lambda: ops.nms(B, S, 0.5, max_output=-1), ValueError, "max_output"),
        (lambda: ops.nms(B, S, 0.5, max_output=2.0), TypeError, "max_output"),
        (lambda: ops.nms(B, S, 0.5, convention="legacy"), ValueError, "convention"),
        (lambda: ops.nms(B[:1].expand(2**31, 4), S[:1].expand(2**31), 0.5), ValueError, "the most is"),
        (lambda: ops.batched_nms(B, S, S[:2], 0.5), ValueError, "idxs must have shape"),
        (lambda: ops.nms_padded(B, S, 0.5, 2), ValueError, r"boxes must have shape \(B, N, 4\)"),
        (lambda: ops.nms_padded(B[None], S[None], 0.5, None), TypeError, "max_output"),
        (lambda: ops.nms_padded(B[None], S[None], 0.5, 2, valid=S[None]), TypeError, "valid must have dtype"),
        (lambda: ops.multiclass_nms(B, S, 0.5), ValueError, r"scores must have shape \(3, C\)"),
        (lambda: ops.multiclass_nms(B[:, None], B, 0.5), ValueError, r"scores must have shape \(3, 1\)"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
