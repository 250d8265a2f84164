"""What only a GPU can show, mostly about the merge and NMS. Their answers are tested on it in tests/ops."""

import warnings

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.support.twins import tiny_bert
from vitfast import GradientMask, explain, ops
from vitfast.bert import BertModel
from vitfast.ops._nms.samples import clustered_boxes, scattered_boxes

pytestmark = pytest.mark.gpu

SHAPES = [(1000 + n,) for n in range(192)]


def draw(device):
    """New inputs for `without_waiting`."""
    boxes = torch.stack([clustered_boxes(3000) for _ in range(2)])
    grads = [torch.randn(shape) for shape in SHAPES * 2]
    return [tensor.to(device) for tensor in (boxes, torch.rand(2, 3000), *grads)]


def without_waiting(mask, boxes, scores, *grads):
    """Every op that needs nothing back from the device."""
    texts, images = list(grads[: len(SHAPES)]), grads[len(SHAPES) :]
    return [
        *ops.nms_padded(boxes, scores, 0.7, 300, valid=scores > 0.1),
        ops.multiclass_nms(boxes[0, :300], scores.view(300, 20), 0.3),
        ops.multiclass_nms(boxes.transpose(0, 1), scores.t(), 0.3),
        ops.masked_grad_merge(texts[0], images[0], texts[0] > 0),
        *mask.merge_(texts, images),
    ]


def half_pruned(inputs):
    mask = GradientMask(grads := inputs[2 : 2 + len(SHAPES)])
    mask.prune_(grads, 0.5)
    return mask


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_device=False)


def test_side_stream():
    on_cpu = draw("cpu")
    late = [tensor.cuda() for tensor in on_cpu]
    inputs, mask = [torch.zeros_like(tensor) for tensor in late], half_pruned(late)
    without_waiting(mask, *inputs)  # loading a kernel may wait for the whole device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)  # a kernel on any other stream would read the zeros
        torch._foreach_copy_(inputs, late)
        found = without_waiting(mask, *inputs)
        torch.cuda._sleep(500_000_000)
        torch._foreach_copy_(scratch := [torch.zeros_like(tensor) for tensor in late], late)
        pruned = half_pruned(scratch)
    torch.cuda.synchronize()
    expected = half_pruned(on_cpu)
    assert_same(pruned.state_dict(), expected.state_dict())
    assert_same(found, without_waiting(expected, *on_cpu))


def test_graph_replays_on_new_inputs_and_a_newly_pruned_mask():
    """A capture also fails if anything in it waits for the device."""
    inputs = draw("cuda")
    mask, twin = half_pruned(inputs), half_pruned([tensor.cpu() for tensor in inputs])
    without_waiting(mask, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = without_waiting(mask, *inputs)
    for _ in range(2):
        on_cpu = draw("cpu")
        for tensor, values in zip(inputs, on_cpu, strict=True):
            tensor.copy_(values)
        mask.prune_(inputs[-len(SHAPES) :], 0.1)
        twin.prune_(on_cpu[-len(SHAPES) :], 0.1)
        graph.replay()
        assert_same(found, without_waiting(twin, *on_cpu))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    on_cpu = draw("cpu")
    inputs = [tensor.to("cuda:1") for tensor in on_cpu]
    found = without_waiting(half_pruned(inputs), *inputs)
    assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in found} == {1}
    assert_same(found, without_waiting(half_pruned(on_cpu), *on_cpu))


@pytest.mark.real_gpu("the launches of the extension")
def test_a_model_merges_in_one_launch():
    inputs = draw("cuda")
    mask = half_pruned(inputs)
    with warnings.catch_warnings(action="ignore"), profile(activities=[ProfilerActivity.CUDA]) as trace:
        mask.merge_(inputs[2 : 2 + len(SHAPES)], inputs[-len(SHAPES) :])
        torch.cuda.synchronize()
    (launch,) = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert "merge_tensors" in launch.name


@pytest.mark.real_gpu("a kernel's scratch memory")
def test_nms_of_many_boxes_in_linear_memory():
    """A full matrix of their overlaps would take 20 GB, and its size would overflow 32 bits."""
    on_cpu = scattered_boxes(400_000), torch.rand(400_000)
    inputs = [tensor.cuda() for tensor in on_cpu]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_same(ops.nms(*inputs, 0.3), ops.nms(*on_cpu, 0.3))
    assert torch.cuda.max_memory_allocated() - before < 50 * 400_000


def test_more_images_than_a_grid_has_rows():
    on_cpu = clustered_boxes(70_000 * 4, objects=2).view(-1, 4, 4), torch.rand(70_000, 4)
    assert_same(ops.nms_padded(*(x.cuda() for x in on_cpu), 0.5, 3), ops.nms_padded(*on_cpu, 0.5, 3))


@pytest.mark.real_gpu("a kernel's indexing")
def test_a_gradient_past_32_bits():
    text = torch.ones(2**31 + 70, dtype=torch.bfloat16, device="cuda")
    text[-5:] = 0.5
    mask = GradientMask([text])
    mask.prune_([text], 7 / len(text))
    mask.merge_([text], [None])
    assert (text[:3].tolist(), text[-6:].tolist()) == ([0, 0, 1], [1, 0, 0, 0, 0, 0])


@pytest.mark.real_gpu("races")
def test_repeated_calls_agree():
    """Blocks run at once here, so a race between them would show as a change."""
    boxes, scores = clustered_boxes(20_000), torch.rand(20_000)
    grads = [torch.randn(3_000_001).bfloat16() for _ in range(3)]

    def results(boxes, scores, *grads):
        mask = GradientMask(grads)
        mask.prune_(grads, 0.3)
        return ops.nms(boxes, scores, 0.7), mask.state_dict()

    expected, inputs = results(boxes, scores, *grads), [x.cuda() for x in (boxes, scores, *grads)]
    for _ in range(50):
        assert_same(results(*inputs), expected)


def test_a_loaded_model_needs_no_network_and_keeps_its_kernels(tmp_path):
    """Left to itself, transformers fetches kernels from the Hub when a model on a GPU changes mode."""
    BertModel(tiny_bert()).save_pretrained(tmp_path)
    model = BertModel.from_pretrained(tmp_path).cuda().train()
    assert "calls" not in explain(model)
    assert not getattr(model, "use_kernels", False)
