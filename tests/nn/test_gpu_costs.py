"""Budgets for what a model asks of a GPU whatever its size: launches, waits and compilations."""

from collections import Counter

import pytest
import torch

import vitfast
from tests.support.compiler import noting_launches
from tests.support.counting import TorchWork, noting_waits
from tests.support.graphs import captured
from tests.support.targets import NATIVE_DEVICES
from tests.support.twins import MASK, assert_close, text_batch, tiny_bert, tiny_vit, twins
from vitfast import ops
from vitfast.bert import BertForMaskedLM, BertForSequenceClassification, BertModel
from vitfast.nn import _graphs
from vitfast.vit import ViTForImageClassification

DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}


def vit(device="cpu", **changes):
    inputs = {"pixel_values": torch.randn(3, 3, 12, 12), "labels": torch.randint(3, (3,))}
    model = ViTForImageClassification(tiny_vit(**changes))
    return model.to(device), {name: value.to(device) for name, value in inputs.items()}


def bert(device="cpu", **changes):
    model = BertForSequenceClassification(tiny_bert(**DROPOUT | changes))
    inputs = {
        "attention_mask": torch.arange(7) < torch.tensor([[3], [7], [5]]),
        "labels": torch.randint(3, (3,)),
    }
    return model.to(device), {name: value.to(device) for name, value in (text_batch() | inputs).items()}


def masked_lm(device="cpu"):
    inputs = text_batch(device)
    labels = inputs["input_ids"].masked_fill(inputs["token_type_ids"] == 0, -100)
    return BertForMaskedLM(tiny_bert(**DROPOUT)).to(device), inputs | {"labels": labels, "masked_only": True}


def step(model, inputs, training):
    with torch.set_grad_enabled(training):
        loss = model.train(training)(**inputs).loss
    if training:
        loss.backward()


def launches(model, inputs, training):
    with noting_launches() as ours, TorchWork() as work:
        step(model, inputs, training)
    return Counter([launch.name for launch in ours] + work.launches)


def launches_in_the_driver(model, inputs, training):
    from tests.support.mock_gpu import device

    model, mask = model.bfloat16(), inputs.get("attention_mask")
    inputs = inputs | (
        {"pixel_values": inputs["pixel_values"].bfloat16()}
        if mask is None
        else {"attention_mask": mask.cpu()}
    )
    with device.dry(), torch.autograd.set_multithreading_enabled(False):
        before = device.state.launches
        step(model, inputs, training)
    return device.state.launches - before


@pytest.mark.mock_gpu
@pytest.mark.parametrize(
    ("build", "training", "budget"), [(vit, False, 10), (bert, False, 10), (vit, True, 34), (bert, True, 36)]
)
def test_launches_per_layer(monkeypatch, build, training, budget):
    from tests.support.mock_gpu import plugin

    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", plugin.count_and_skip)
    _, two, three = (launches_in_the_driver(*build("cuda", num_hidden_layers=n), training) for n in (1, 2, 3))
    assert 0 < three - two <= budget


# On our attention, op by op. Inference is six products, attention, the activation and two norms. Backward
# adds twelve products, seven kernels, and sums. BERT's dropout adds three seeds and the keys' hashes, twice.
@pytest.mark.parametrize(
    ("build", "training", "budget"), [(vit, False, 10), (bert, False, 10), (vit, True, 35), (bert, True, 42)]
)
def test_launches_per_layer_under_a_mode(build, training, budget):
    two, three = (launches(*build(num_hidden_layers=layers), training) for layers in (2, 3))
    layer = three - two
    assert (layer["attention_forward"], layer["norm_forward"]) == (1, 2)
    assert layer.total() <= budget, layer


@pytest.mark.parametrize("shape", [(3, 7), (3, 7, 7)], ids=["keys", "each query"])
def test_a_mask_is_prepared_once_for_all_layers(shape):
    model = BertModel(tiny_bert(num_hidden_layers=3))
    with noting_launches() as launched:
        model(text_batch()["input_ids"], torch.rand(shape) < 0.5)[0].sum().backward()
    names = Counter(launch.name for launch in launched)
    assert (names["attention_forward"], names["attention_list_keys"] + names["attention_survey_mask"]) == (
        3,
        1,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("build", "budget"), [(vit, 0), (bert, 1), (masked_lm, 1)])
def test_waits_per_step(training, build, budget):
    model, inputs = build("cuda")
    step(model, inputs, training)  # libraries set themselves up
    with noting_waits("cuda") as waits:
        step(model, inputs, training)
    assert len(waits) == budget, waits


def test_no_wait_where_the_caller_gives_the_lengths(main_target):
    q, offsets = main_target.randn(9, 2, 8), main_target.tensor([0, 4, 9])
    with noting_waits(main_target.device) as waits:
        ops.attention_packed(q, q, q, offsets, dropout_p=0.1).sum().backward()
    assert waits == []


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("model_class", [BertModel, BertForSequenceClassification])
def test_mask_on_the_host_needs_no_value_from_the_device(monkeypatch, model_class, skip_padding):
    """Meta tensors have no values, so reading one would raise."""
    monkeypatch.setattr(ops, "may_read_values", lambda tensor: True)
    monkeypatch.setattr(ops, "attends_packed", lambda *_: True)
    model, ids = model_class(tiny_bert()).to("meta"), text_batch("meta")["input_ids"]
    model(ids, MASK, skip_padding=skip_padding)[0].sum().backward()
    with pytest.raises(NotImplementedError, match="meta"):
        model(ids, MASK.to("meta"), skip_padding=True)


@pytest.mark.gpu
def test_mask_on_the_host_gives_the_same_answer_with_no_wait():
    model, inputs = bert("cuda")
    expected = model.eval()(**inputs).logits
    inputs["attention_mask"] = inputs["attention_mask"].cpu()
    with noting_waits("cuda") as waits:
        found = model(**inputs)
        found.loss.backward()
    assert waits == []
    assert_close(found.logits, expected)


@pytest.mark.parametrize("device", NATIVE_DEVICES)
@pytest.mark.parametrize(
    "read", [lambda x: x.tolist(), lambda x: x[0].item(), lambda x: x[x > 0], torch.nonzero]
)
def test_waits_are_noticed(device, read):
    x = torch.ones(3, device=device)
    with noting_waits(device) as waits:
        read(x)
    assert waits


def compilations(steps):
    """How many kernels Triton has compiled after each step."""
    with noting_launches() as launched:
        return [output.sum().backward() or len(set(launched)) for output in steps]


@pytest.mark.parametrize("mask_kind", ["padding", "holes", "full"])
@pytest.mark.parametrize("model_class", [BertModel, BertForSequenceClassification])
def test_no_batch_size_or_length_compiles_a_kernel_again(model_class, mask_kind):
    model = model_class(tiny_bert(**DROPOUT))

    def output(batch, length):
        visible = torch.rand(batch, length, length) < 0.6
        visible[0, :, 0] = False  # so that no batch is, by chance, without a hole
        padded = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        mask = {"padding": padded, "holes": visible[:, 0], "full": visible}[mask_kind]
        return model(torch.randint(50, (batch, length)), mask)[0]

    sizes = [(2, 17), (1, 15), (1, 16), (3, 5), (4, 32), (7, 33), (16, 48), (17, 197)]
    counts = compilations(output(*size) for size in sizes)
    assert 0 < counts[0] == counts[-1] <= 11 + (mask_kind == "full"), (
        counts
    )  # which has a kernel to survey it


def test_no_image_size_compiles_a_kernel_again():
    model = ViTForImageClassification(tiny_vit(image_size=32, patch_size=16))
    sizes = [(2, 3, 32, 32), (1, 3, 16, 16), (3, 3, 48, 80), (16, 3, 48, 16), (5, 3, 224, 224)]
    counts = compilations(model(torch.randn(size), interpolate_pos_encoding=True)[0] for size in sizes)
    assert 0 < counts[0] == counts[-1] <= 10, counts


def inputs_of(model_class, device):
    if model_class is ViTForImageClassification:
        return {"pixel_values": torch.randn(3, 3, 12, 12, device=device)}
    inputs = text_batch(device)
    return inputs | {"attention_mask": inputs["attention_mask"][torch.randperm(3)]}


CAPTURED = pytest.mark.parametrize(
    ("model_class", "config"),
    [
        (ViTForImageClassification, tiny_vit),
        (BertForSequenceClassification, tiny_bert),
        (BertModel, tiny_bert),
    ],
)


@CAPTURED
def test_inference_reads_no_value_while_a_graph_is_captured(monkeypatch, model_class, config):
    ours, original = twins(model_class, config())
    inputs = inputs_of(model_class, "cpu")
    monkeypatch.setattr(ops, "may_read_values", lambda tensor: False)
    with torch.no_grad(), noting_waits("cpu") as waits:
        found = ours.eval()(**inputs)[0]
    assert waits == []
    assert_close(found, original.eval()(**inputs)[0])


@pytest.mark.gpu
@CAPTURED
@torch.no_grad()
def test_inference_replays_as_a_cuda_graph(model_class, config):
    ours, original = (model.eval() for model in twins(model_class, config(), "cuda"))
    inputs = inputs_of(model_class, "cuda")
    # The warm-up of a classifier packs its tokens, so the capture is the first to load the padded kernels.
    mode = "relaxed" if model_class is BertForSequenceClassification else "global"
    graph, found = captured(lambda: ours(**inputs)[0], capture_error_mode=mode)
    for _ in range(3):
        for name, value in inputs_of(model_class, "cuda").items():
            inputs[name].copy_(value)
        graph.replay()
        assert_close(found, original(**inputs)[0])


def graphed_twins():
    ours, original = (model.eval() for model in twins(BertForSequenceClassification, tiny_bert(), "cuda"))
    return vitfast.freeze(ours, cuda_graphs=True), original


@pytest.mark.gpu
@torch.no_grad()
def test_a_frozen_graph_replays_with_no_wait():
    (ours, original), inputs = graphed_twins(), text_batch("cuda")
    ours(**inputs)
    with noting_waits("cuda") as waits:
        found = ours(**inputs).logits
    assert waits == []
    assert_close(found, original(**inputs).logits)


@pytest.mark.gpu
@torch.no_grad()
def test_all_models_capture_under_one_lock_and_on_one_stream(monkeypatch):
    seen, capture = [], torch.cuda.graph
    monkeypatch.setattr(
        torch.cuda, "graph", lambda *args: seen.append((_graphs._lock.locked(), args[2])) or capture(*args)
    )
    for _ in range(2):
        graphed_twins()[0](**text_batch("cuda"))
    assert seen == [(True, seen[0][1])] * 2


@pytest.mark.gpu
@torch.no_grad()
def test_a_replay_waits_for_another_models_on_another_stream(monkeypatch):
    (first, _), (second, _), inputs = graphed_twins(), graphed_twins(), text_batch("cuda")
    second(**inputs), first(**inputs)
    waits, wait, side = [], torch.cuda.Stream.wait_stream, torch.cuda.Stream()
    side.wait_stream(own := torch.cuda.current_stream())
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *pair: waits.append(pair) or wait(*pair))
    with torch.cuda.stream(side):
        second(**inputs)
    side.synchronize()
    assert waits == [(side, own)]
