"""A GPU on which our Triton kernels cannot serve: the same answers, for no more launches or waits."""

import copy

import pytest
import torch
import transformers

import vitfast
from tests.support.families import FAMILIES, TEXT_FAMILIES, build, inputs_for
from tests.support.twins import assert_close, assert_same_gradients
from vitfast.ops import _backends, _verification

pytestmark = pytest.mark.filterwarnings("ignore:.*(left to torch|slower reference):vitfast.FallbackWarning")

# SigLIP 2 reads the sizes of its pictures from the GPU, which gives only zeros while launches are counted.
MODELS = [(family, "Model") for family in FAMILIES if family != "siglip2"] + [
    ("bert", "ForSequenceClassification"),
    ("modernbert", "ForSequenceClassification"),
    ("vit", "ForImageClassification"),
]


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setattr(_backends, "_triton_problem", lambda: "Triton is not installed")


def on_gpu(family):
    return {name: value.cuda() for name, value in inputs_for(family).items()}


def result(output):
    return output["logits_per_image"] if "logits_per_image" in output else output[0]


def cost(model, inputs, training, autocast=False):
    """The launches and waits that the driver sees in a step, after one for the libraries to start."""
    from tests.support.mock_gpu import device

    with device.dry(), torch.autograd.set_multithreading_enabled(False), torch.set_grad_enabled(training):
        for _ in range(2):
            model.train(training).zero_grad()
            before = device.state.launches, device.state.waits
            with torch.autocast("cuda", torch.float16, autocast):
                out = result(model(**inputs))
            if training:
                out.sum().backward()
    return device.state.launches - before[0], device.state.waits - before[1]


def assert_costs_no_more(ours, original, inputs):
    for training, autocast in (False, False), (True, False), (False, True), (True, True):
        found, allowed = (cost(model, inputs, training, autocast) for model in (ours, original))
        assert found[0] <= allowed[0] and found[1] <= allowed[1], (training, autocast, found, allowed)  # noqa: PT018


@pytest.mark.mock_gpu
@pytest.mark.usefixtures("no_triton")
@pytest.mark.parametrize(("family", "head"), MODELS)
def test_no_more_launches_or_waits_than_transformers(family, head):
    original = build(family, head).cuda()
    assert_costs_no_more(vitfast.fuse(copy.deepcopy(original)), original, on_gpu(family))


@pytest.mark.mock_gpu
@pytest.mark.parametrize(("family", "head"), MODELS[-3:])
@pytest.mark.parametrize("masked", [True, False])
def test_nor_after_failed_checks(family, head, masked):
    _verification.failed_ops.update(["attention", "add_layer_norm", "patch_embed"])
    original, inputs = build(family, head).cuda(), on_gpu(family)
    inputs = {name: value for name, value in inputs.items() if masked or name != "attention_mask"}
    assert_costs_no_more(vitfast.fuse(copy.deepcopy(original)), original, inputs)


@pytest.mark.mock_gpu
@pytest.mark.parametrize("op", ["attention", "add_layer_norm"])
def test_nor_after_one_failed_check(monkeypatch, op):
    from tests.support.mock_gpu import plugin

    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", plugin.count_and_skip)
    _verification.failed_ops.add(op)
    original = build("bert", "ForSequenceClassification").cuda()
    assert_costs_no_more(vitfast.fuse(copy.deepcopy(original)), original, on_gpu("bert"))


@pytest.mark.mock_gpu
@pytest.mark.usefixtures("no_triton")
def test_nor_as_an_attention_implementation():
    vitfast.register_attention()
    config = transformers.LlamaConfig(**FAMILIES["bert"][1], num_key_value_heads=1, attention_dropout=0.1)
    models = [
        transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=name).cuda()
        for name in ("vitfast", "sdpa")
    ]
    inputs = on_gpu("bert")
    assert_costs_no_more(*models, inputs)
    assert_costs_no_more(*models, {"input_ids": inputs["input_ids"]})


@pytest.mark.gpu
@pytest.mark.usefixtures("no_triton")
@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "dinov2"])
def test_the_answers_are_the_originals(family):
    original, inputs = build(family).cuda(), on_gpu(family)
    ours = vitfast.fuse(copy.deepcopy(original))
    real = inputs["attention_mask"].bool() if family in TEXT_FAMILIES else ...
    found, expected = (model(**inputs)[0][real] for model in (ours, original))
    assert_close(found, expected)
    for out in (found, expected):
        out.sin().sum().backward()
    assert_same_gradients(ours, original, 1e-4)
    with torch.no_grad():
        assert_close(vitfast.freeze(ours, cuda_graphs=True)(**inputs)[0][real], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["attention", "add_layer_norm"])
@pytest.mark.parametrize(("family", "head"), [("bert", "ForSequenceClassification"), ("mpnet", "Model")])
def test_a_seed_gives_one_dropout_mask_with_and_without_gradients(family, head, op):
    _verification.failed_ops.add(op)
    model, inputs = vitfast.fuse(build(family, head).cuda()).train(), on_gpu(family)

    def seeded(seed, learns):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(learns):
            return model(**inputs)[0].detach()

    with pytest.warns(vitfast.FallbackWarning, match=f"{op} is left to torch.*failed its check"):
        expected = seeded(0, True)
    assert_close(seeded(0, False), expected)
    assert (seeded(1, False) - expected).abs().max() > 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_check_that_fails_before_a_recomputation_does_not_change_it(reentrant):
    model, inputs = vitfast.fuse(build("bert").cuda()).train(), on_gpu("bert")
    embedded, grads = model.embeddings.word_embeddings(inputs["input_ids"]).detach().requires_grad_(), []

    def whole(x):
        return model(inputs_embeds=x, attention_mask=inputs["attention_mask"])[0]

    for fails in (False, True):
        torch.manual_seed(0)
        out = torch.utils.checkpoint.checkpoint(whole, embedded, use_reentrant=reentrant)
        _verification.failed_ops.update(["attention", "add_layer_norm"] * fails)
        out.sin().sum().backward()
        grads.append(embedded.grad)
        embedded.grad = None
    assert_close(*grads)
