"""Every family, fused and frozen, beside transformers. A `FallbackWarning` fails a test."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import vitfast
from tests.support.families import FAMILIES, TEXT_FAMILIES, build, inputs_for
from tests.support.targets import NATIVE_DEVICES
from tests.support.twins import MASK, assert_close
from vitfast.nn import _route


def pair(family, head="Model", device="cpu", **changes):
    original = build(family, head, **changes).to(device)
    inputs = {name: value.to(device) for name, value in inputs_for(family).items()}
    return vitfast.fuse(copy.deepcopy(original)), original, inputs


def assert_same(found, expected):
    assert type(found) is type(expected)
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert ours is theirs is None or assert_close(ours, theirs) is None


def gradients(model, inputs):
    torch.manual_seed(0)
    outputs = [output for output in tree_leaves(model(**inputs)) if output is not None]
    loss = sum((output * torch.randn(output.shape, device=output.device)).mean() for output in outputs)
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("device", NATIVE_DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients(family, device):
    ours, original, inputs = pair(family, device=device)
    assert_same(ours(**inputs), original(**inputs))
    assert_same(ours(**inputs, return_dict=False), original(**inputs, return_dict=False))
    assert_same(gradients(ours, inputs), gradients(original, inputs))
    assert "own forward" not in vitfast.explain(ours)


@pytest.mark.parametrize("most_native_tokens", [0, 256])
@pytest.mark.parametrize("family", FAMILIES)
def test_inference(family, most_native_tokens, monkeypatch):
    monkeypatch.setattr(_route, "MOST_UNFROZEN_TOKENS", most_native_tokens)
    ours, original, inputs = pair(family)
    with torch.no_grad():
        assert_same(ours(**inputs), original(**inputs))


@pytest.mark.parametrize("family", FAMILIES)
def test_frozen(family):
    ours, original, inputs = pair(family)
    vitfast.freeze(ours)
    for model in (ours, pickle.loads(pickle.dumps(ours))):
        assert_same(model(**inputs), original(**inputs))
        routes = [line for line in vitfast.explain(model).splitlines() if line.startswith("  layer")]
        assert {route.partition(": ")[2] for route in routes} == {"one native call, in the weights' dtype"}


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_and_attentions(family):
    ours, original, inputs = pair(family, attn_implementation="eager")
    inputs |= {"output_hidden_states": True, "output_attentions": True}
    if family == "modernbert":  # where a window holds only padding, eager attention and SDPA disagree
        inputs["attention_mask"] = MASK.index_fill(1, torch.tensor([1, 4]), 1)
    assert_same(ours(**inputs), original(**inputs))


@pytest.mark.parametrize("family", FAMILIES)
def test_training_with_checkpoints(family):
    ours, original, inputs = pair(family)
    for model in (ours, original):
        for module in model.train().modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(gradients(ours, inputs), gradients(original, inputs))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "clip", "siglip"])
def test_skip_padding_gives_zeros_there(family, frozen):
    ours, original, inputs = pair(family)
    vitfast.fuse(vitfast.freeze(ours) if frozen else ours, skip_padding=True)
    inputs.pop("pixel_values", None)
    found, expected = (getattr(model, "text_model", model)(**inputs) for model in (ours, original))
    expected.last_hidden_state = expected.last_hidden_state * inputs["attention_mask"][..., None]
    assert_same(found, expected)


HEADS = [
    *((family, "ForSequenceClassification") for family in TEXT_FAMILIES),
    *((family, "ForMaskedLM") for family in TEXT_FAMILIES),
    *((family, "ForImageClassification") for family in ("vit", "deit", "dinov2")),
    ("deit", "ForImageClassificationWithTeacher"),
    ("bert", "ForTokenClassification"),
    ("bert", "ForQuestionAnswering"),
]


@pytest.mark.parametrize(("family", "head"), HEADS)
def test_under_a_head(family, head):
    ours, original, inputs = pair(family, head)
    assert_same(gradients(ours, inputs), gradients(original, inputs))
    assert_same(vitfast.freeze(ours)(**inputs), original(**inputs))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hooked_layer_runs_itself(family):
    ours, original, inputs = pair(family)
    for model in (ours, original):
        stack = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        stack[1].register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))
    with pytest.warns(vitfast.FallbackWarning, match="hooked"):
        found = ours(**inputs)
    assert_same(found, original(**inputs))


@pytest.mark.parametrize("family", ["bert", "roberta", "electra"])
def test_a_decoder_is_refused_by_name_and_left_as_it_was(family):
    model = build(family, "ForSequenceClassification", is_decoder=True)
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match="is_decoder"):
        vitfast.fuse(model)
    assert [type(module) for module in model.modules()] == classes


@pytest.mark.parametrize("family", ["albert", "gpt2", "llama"])
def test_attn_implementation_serves_models_with_no_adapter(family, monkeypatch):
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)).eval()
    ids, calls, ours = torch.randint(50, MASK.shape), [], vitfast.ops.scaled_dot_product_attention
    masks = None, MASK.index_fill(1, torch.tensor(0), 1)
    expected = [model(ids, attention_mask=mask)[0] for mask in masks]
    monkeypatch.setattr(
        vitfast.ops, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or ours(*a, **k)
    )
    vitfast.register_attention()
    model.set_attn_implementation("vitfast")
    assert_same([model(ids, attention_mask=mask)[0] for mask in masks], expected)
    assert len(calls) == 4


@pytest.mark.filterwarnings("ignore")
def test_a_traced_model_takes_another_mask():
    ours, original, inputs = pair("bert", "ForSequenceClassification", return_dict=False)
    traced = torch.jit.trace(ours, (inputs["input_ids"], MASK))
    assert_same(traced(inputs["input_ids"], MASK.flip(0)), original(inputs["input_ids"], MASK.flip(0)))
