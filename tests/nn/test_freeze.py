import copy
import lzma
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import vitfast
from tests.support.families import build, inputs_for
from tests.support.twins import assert_close, text_batch, tiny_bert, tiny_vit, twins
from vitfast.bert import BertForMaskedLM, BertForSequenceClassification
from vitfast.nn import _run_graphs, plan_of
from vitfast.vit import ViTForImageClassification

CASES = {
    "vit": lambda: (ViTForImageClassification, tiny_vit(), {"pixel_values": torch.randn(30, 3, 12, 12)}),
    "vit without qkv bias": lambda: (
        ViTForImageClassification,
        tiny_vit(qkv_bias=False),
        {"pixel_values": torch.randn(2, 3, 12, 12)},
    ),
    "bert": lambda: (BertForSequenceClassification, tiny_bert(hidden_dropout_prob=0.5), text_batch()),
    "tied weights": lambda: (BertForMaskedLM, tiny_bert(), text_batch()),
}


def frozen_twins(case="bert", device="cpu"):
    model_class, config, inputs = CASES[case]()
    ours, original = twins(model_class, config, device)
    assert vitfast.freeze(ours) is ours
    return ours, original.eval(), {name: value.to(device) for name, value in inputs.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_same_answers(case, device):
    ours, original, inputs = frozen_twins(case, device)
    expected = original(**inputs).logits
    for _ in range(2):
        assert_close(ours(**inputs).logits, expected)
        with torch.autocast(device, torch.bfloat16):
            assert_close(ours(**inputs).logits.float(), expected, 0.1)
    assert not ours(**inputs).logits.requires_grad


def test_layers_are_one_native_call():
    ours, _, inputs = frozen_twins()
    assert "layers 0-1: one native call" in vitfast.explain(ours)
    ours(**inputs)
    with mock.patch.object(vitfast.ops, "add_layer_norm", side_effect=AssertionError):
        ours(**inputs)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.detach().numpy().__imul__(2),
        lambda weight: setattr(weight, "data", weight.data * 2),
        lambda weight: weight.detach()[3, 5].add_(1),
        lambda weight: setattr(weight, "data", weight.data.T),
    ],
    ids=["through data", "through numpy", "new data", "one value", "transposed in place"],
)
@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_writes_are_seen(write, frozen):
    ours, original, inputs = frozen_twins()
    if not frozen:
        vitfast.unfreeze(ours).eval()
    before = ours(**inputs).logits
    for model in (ours, original):
        write(model.bert.encoder.layer[0].attention.self.value.weight)
    assert_close(ours(**inputs).logits, original(**inputs).logits)
    assert not torch.equal(before, ours(**inputs).logits)


@torch.no_grad()
def test_a_model_that_is_not_frozen_keeps_no_memory_that_its_parameters_have_left():
    ours = vitfast.fuse(build("modernbert"))
    ours(**inputs_for("modernbert"))
    memory = StorageWeakRef(ours.layers[0].attn.Wqkv.weight.untyped_storage())
    ours.double()
    assert memory.expired()


def test_a_precision_that_gradients_rule_out_is_announced():
    ours, original, _ = frozen_twins()
    embeds = torch.randn(2, 5, original.config.hidden_size, requires_grad=True)
    with pytest.warns(vitfast.FallbackWarning, match="not in int8: a gradient is needed"):
        found = vitfast.freeze(ours, precision="int8")(inputs_embeds=embeds).logits
    assert_close(found, original(inputs_embeds=embeds).logits)


def test_unfreeze_restores_modes_and_gradients():
    ours = BertForSequenceClassification(tiny_bert()).train()
    ours.bert.embeddings.eval().requires_grad_(False)

    def state():
        return [module.training for module in ours.modules()], [p.requires_grad for p in ours.parameters()]

    before = state()
    vitfast.freeze(vitfast.freeze(ours), precision="int8")(**text_batch())
    assert {type(module) for module in ours.modules() if isinstance(module, torch.nn.Linear)} == {
        torch.nn.Linear
    }
    assert vitfast.unfreeze(ours) is ours
    assert state() == before
    assert "not frozen" in vitfast.explain(ours)


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.02), ("int8", 0.05)])
def test_lower_precisions_are_close_and_not_the_same(precision, tolerance):
    ours, original, inputs = frozen_twins("tied weights")
    found, expected = vitfast.freeze(ours, precision=precision)(**inputs).logits, original(**inputs).logits
    assert found.dtype == torch.float32
    assert 1e-5 < (found - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize(
    ("model", "precision"), [(torch.nn.Linear(2, 2), "int8"), (torch.nn.Linear(2, 2), "int4")]
)
def test_a_precision_that_cannot_be_had_is_refused(model, precision):
    with pytest.raises(ValueError, match=precision):
        vitfast.freeze(model, precision=precision)
    assert model.training


def test_threads_share_a_model():
    ours, original, _ = frozen_twins()
    batches = [torch.randint(50, (1 + count % 3, 2 + count)) for count in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for ids, found in zip(batches, pool.map(lambda ids: ours(ids).logits, batches), strict=True):
            assert_close(found, original(ids).logits)


def test_cuda_graphs_do_nothing_on_a_cpu():
    ours, original, inputs = frozen_twins()
    assert "cuda_graphs: does nothing" in vitfast.explain(vitfast.freeze(ours, cuda_graphs=True))
    assert_close(ours(**inputs).logits, original(**inputs).logits)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["vit", "bert", "tied weights"])
def test_cuda_graphs_keep_results_and_follow_the_weights(case):
    ours, original, inputs = frozen_twins(case, "cuda")
    vitfast.freeze(ours, cuda_graphs=True)
    batches = [{name: value[:count] for name, value in inputs.items()} for count in (3, 1, 2, 3)]
    for _ in range(2):
        for batch, found in [(batch, ours(**batch).logits) for batch in batches]:
            assert_close(found, original(**batch).logits)
        assert len(plan_of(ours.base_model).prepared["graphs"]._graphs) == 3
        for model in (ours, original):
            for parameter in model.parameters():
                parameter.data = parameter.data * 1.1


@pytest.mark.gpu
def test_cuda_graphs_are_few_and_go_when_a_module_changes(monkeypatch):
    monkeypatch.setattr(_run_graphs, "MOST_GRAPHS", 2)
    ours, original, inputs = frozen_twins("bert", "cuda")
    vitfast.freeze(ours, cuda_graphs=True)
    for count in (1, 2, 3):
        batch = {name: value[:count] for name, value in inputs.items()}
        assert_close(ours(**batch).logits, original(**batch).logits)
    assert len(plan_of(ours.bert).prepared["graphs"]._graphs) == 2
    assert "a CUDA graph for each bucket" in vitfast.explain(ours)

    batch = {name: value[:2] for name, value in inputs.items()}
    for model in (ours, original):
        model.bert.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.ReLU()
    assert_close(ours(**batch).logits, original(**batch).logits)


def test_models_pickled_whole_by_version_1_load():
    pytest.importorskip("timm")
    with lzma.open(Path(__file__).parents[1] / "data/v1/whole_models.pt.xz") as file:
        cases = torch.load(file, weights_only=False)
    for name, (model, inputs, expected) in cases.items():
        output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        assert_close(output if isinstance(output, torch.Tensor) else output[0], expected)
        assert ("one native call" in vitfast.explain(model)) == name.startswith("frozen")


def test_later_changes_to_the_weights_are_seen():
    ours, _, inputs = frozen_twins()
    ours(**inputs)
    _, other, _ = frozen_twins()
    ours.load_state_dict(other.state_dict())
    assert_close(ours(**inputs).logits, other(**inputs).logits)
    assert ours.bfloat16()(**inputs).logits.dtype == torch.bfloat16


def test_copies_and_checkpoints(tmp_path):
    ours, _, inputs = frozen_twins()
    expected = ours(**inputs).logits
    ours.save_pretrained(tmp_path)
    loaded = transformers.BertForSequenceClassification.from_pretrained(tmp_path)
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), loaded):
        assert_close(clone(**inputs).logits, expected)


def test_gradients_still_reach_an_input():
    ours, original, inputs = frozen_twins("vit")
    with torch.inference_mode():
        ours(**inputs)
    pixels = inputs["pixel_values"].requires_grad_()
    assert_close(*(torch.autograd.grad(model(pixels).logits.sum(), pixels)[0] for model in (ours, original)))


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="model must be"):
        vitfast.freeze("google/vit-base-patch16-224")
