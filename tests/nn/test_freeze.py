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
from tests.support.twins import TINY, assert_close, text_batch, tiny_bert, tiny_vit, twins
from vitfast.bert import BertForMaskedLM, BertForSequenceClassification
from vitfast.nn import _encode, _graphs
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
    with mock.patch.object(_encode, "interpret", side_effect=AssertionError):
        ours(**inputs)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.detach().numpy().__imul__(2),
        lambda weight: setattr(weight, "data", weight.data * 2),
        lambda weight: weight.detach()[3, 5].add_(1),
        lambda weight: weight.data[:, 17:19].zero_(),
        lambda weight: setattr(weight, "data", weight.data.T),
    ],
    ids=["through data", "through numpy", "new data", "one value", "two columns", "transposed in place"],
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


@pytest.mark.parametrize("prepare", [vitfast.fuse, vitfast.freeze])
@torch.no_grad()
def test_no_memory_is_kept_that_the_parameters_have_left(prepare):
    ours = prepare(build("modernbert", attention_bias=True, mlp_bias=True))
    ours(**inputs_for("modernbert"))
    memory = [StorageWeakRef(parameter.untyped_storage()) for parameter in ours.parameters()]
    ours.double()
    assert all(storage.expired() for storage in memory)


@torch.no_grad()
def test_a_write_to_a_bias_that_is_cut_in_three_is_seen():
    original, inputs = build("modernbert", attention_bias=True), inputs_for("modernbert")
    ours = vitfast.freeze(copy.deepcopy(original))
    for model in (ours, original):
        model.layers[0].attn.Wqkv.bias.data[70] = 3
    assert_close(ours(**inputs)[0], original(**inputs)[0])


def test_explain_tells_of_an_alias_that_slows_each_call():
    ours, _, inputs = frozen_twins()
    assert "slowed" not in vitfast.explain(ours)
    state = ours.state_dict()
    assert "slowed by comparing 12 of them" in vitfast.explain(ours)
    del state
    ours(**inputs)
    assert "slowed" not in vitfast.explain(ours)


def test_freeze_packs_at_once():
    ours, _, inputs = frozen_twins()
    with mock.patch.object(vitfast.ops, "PackedWeight", side_effect=AssertionError):
        ours(**inputs)


def test_float32_overrides_autocast_and_narrower_weights():
    ours, original, inputs = frozen_twins("tied weights")
    vitfast.freeze(ours, precision="float32")
    with torch.autocast("cpu", torch.bfloat16):
        found = ours.bert(**inputs)[0]
    assert_close(found, original.bert(**inputs)[0])
    expected = original.bfloat16().float().bert(**inputs)[0]
    assert_close(ours.bfloat16().bert(**inputs)[0].float(), expected, 2**-8)


def test_nothing_to_speed_up_is_announced_by_name():
    config = transformers.BigBirdConfig(**TINY, vocab_size=50, max_position_embeddings=16)
    with pytest.warns(
        vitfast.FallbackWarning, match="nothing to speed up: Sequential, with its BigBirdModel"
    ):
        vitfast.freeze(torch.nn.Sequential(transformers.BigBirdModel(config)))


class Doubled(torch.Tensor):
    """Stands for a quantized weight, whose product only it knows."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return 2 * function(*args, **kwargs or {})


@pytest.mark.parametrize("early", [False, True])
def test_a_subclassed_weight_is_a_leaf(early):
    original, inputs = build("bert"), inputs_for("bert")
    ours = copy.deepcopy(original) if early else vitfast.freeze(copy.deepcopy(original))
    for model in (ours, original):
        dense = model.encoder.layer[1].intermediate.dense
        dense.weight = torch.nn.Parameter(dense.weight.data.as_subclass(Doubled), requires_grad=False)
    assert_close((vitfast.freeze(ours) if early else ours)(**inputs)[0], original(**inputs)[0])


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
    assert "until it is frozen" in vitfast.explain(ours)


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


@pytest.fixture
def captures(monkeypatch):
    """The stream of each."""
    streams, capture = [], torch.cuda.graph
    monkeypatch.setattr(torch.cuda, "graph", lambda *args: streams.append(args[2]) or capture(*args))
    return streams


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["modernbert", "mpnet", "clip"])
def test_cuda_graphs_cover_rotary_positions_biases_and_causality_on_one_stream(family, captures):
    original = build(family).cuda()
    ours = vitfast.freeze(copy.deepcopy(original), cuda_graphs=True)
    ours, original = (getattr(model, "text_model", model) for model in (ours, original))
    for count, length in (3, 7), (4, 5), (1, 6):
        ids, mask = torch.randint(3, 49, (count, length)).cuda(), (torch.arange(length) < 4).expand(count, -1)
        found, expected = (
            model(input_ids=ids, attention_mask=mask.cuda())[0][:, :4] for model in (ours, original)
        )
        assert_close(found, expected)
    assert captures == [captures[0]] * 2


@pytest.mark.gpu
def test_a_capture_that_fails_is_tried_once_and_announced(monkeypatch):
    ours, original, inputs = frozen_twins("bert", "cuda")
    vitfast.freeze(ours, cuda_graphs=True)
    monkeypatch.setattr(torch.cuda, "graph", capture := mock.Mock(side_effect=RuntimeError("out of memory")))
    with pytest.warns(vitfast.FallbackWarning, match="could not be captured.*out of memory"):
        ours(**inputs)
    assert_close(ours(**inputs).logits, original(**inputs).logits)
    assert capture.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["vit", "bert", "tied weights"])
def test_cuda_graphs_keep_results_and_follow_the_weights(case, captures):
    ours, original, inputs = frozen_twins(case, "cuda")
    vitfast.freeze(ours, cuda_graphs=True)
    batches = [{name: value[:count] for name, value in inputs.items()} for count in (3, 1, 2, 3)]
    for turn in (1, 2):
        for batch, found in [(batch, ours(**batch).logits) for batch in batches]:
            assert_close(found, original(**batch).logits)
        assert len(captures) == 3 * turn
        for model in (ours, original):
            for parameter in model.parameters():
                parameter.data = parameter.data * 1.1


@pytest.mark.gpu
def test_cuda_graphs_are_few_and_go_when_a_module_changes(monkeypatch, captures):
    monkeypatch.setattr(_graphs, "MOST_GRAPHS", 2)
    ours, original, inputs = frozen_twins("bert", "cuda")
    vitfast.freeze(ours, cuda_graphs=True)
    for count in (1, 2, 3):
        batch = {name: value[:count] for name, value in inputs.items()}
        assert_close(ours(**batch).logits, original(**batch).logits)
    assert len(captures) == 2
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


def test_models_frozen_and_pickled_by_the_last_release_load():
    with lzma.open(Path(__file__).parents[1] / "data/1267b79/frozen_models.pt.xz") as file:
        cases = torch.load(file, weights_only=False)
    for name, (model, inputs, expected) in cases.items():
        output = model(**inputs)
        assert_close(
            output if name == "timm" else output[0], expected, 0.02 if name == "modernbert" else 2e-5
        )
        assert f"one native call, in {'int8' if name == 'modernbert' else 'the'}" in vitfast.explain(model)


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
