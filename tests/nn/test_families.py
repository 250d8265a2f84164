"""Every family, fused and frozen, beside transformers. A `FallbackWarning` fails a test."""

import copy
import pickle
import warnings
from unittest import mock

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


def tensors_of(output):
    for leaf in tree_leaves(output):
        is_cache = isinstance(leaf, transformers.Cache)
        yield from [x for layer in leaf.layers for x in (layer.keys, layer.values)] if is_cache else [leaf]


def assert_same(found, expected, tolerance=2e-5):
    assert type(found) is type(expected)
    for ours, theirs in zip(tensors_of(found), tensors_of(expected), strict=True):
        assert ours is theirs is None or assert_close(ours, theirs, tolerance) is None


def gradients(model, inputs):
    torch.manual_seed(0)
    outputs = [output for output in tensors_of(model(**inputs)) if output is not None]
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
def test_a_frozen_call_compares_no_weights(family):
    model, inputs = vitfast.freeze(build(family)), inputs_for(family)
    model(**inputs)
    with mock.patch.object(vitfast.ops, "digest_of_values") as digest:
        model(**inputs)
    assert not digest.called


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.03), ("int8", 0.08)])
@pytest.mark.parametrize("family", FAMILIES)
def test_narrow_precisions_come_close(family, precision, tolerance):
    ours, original, inputs = pair(family)
    found, expected = vitfast.freeze(ours, precision=precision)(**inputs), original(**inputs)
    assert_same(found, expected, tolerance)
    assert not torch.equal(found[0], vitfast.freeze(ours)(**inputs)[0])


YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 10}
OPTIONS = {  # those that change a family's arithmetic
    "bert": [{"hidden_act": name} for name in ("relu", "gelu_new", "mish")] + [{"layer_norm_eps": 0.1}],
    "distilbert": [{"activation": "relu", "sinusoidal_pos_embds": True}],
    "albert": [
        {"num_hidden_groups": 2},
        {"inner_group_num": 2},
        {"num_hidden_groups": 3, "hidden_act": "gelu"},
    ],
    "modernbert": [
        {"norm_bias": True, "mlp_bias": True, "attention_bias": True},
        {"hidden_activation": "silu"},
    ],
    "nomic-bert": [{"rope_parameters": YARN}, {"hidden_act": "gelu"}, {"head_dim": 8}],
    "gte": [{"type_vocab_size": 0}, {"rope_parameters": YARN, "hidden_act": "silu"}],
    "jina-v3": [{"rope_parameters": YARN, "hidden_act": "relu"}],
    "eurobert": [{"attention_bias": True, "mlp_bias": True}, {"num_key_value_heads": 1, "rms_norm_eps": 0.1}],
    "qwen3": [
        {"use_cache": False},
        {"attention_bias": True, "num_key_value_heads": 4, "rope_parameters": YARN},
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0, "use_cache": False},
    ],
    "vit": [{"qkv_bias": False}],
    "dinov2": [{"use_swiglu_ffn": True}, {"qkv_bias": False, "drop_path_rate": 0.5}],
    "dinov2 with registers": [{"use_swiglu_ffn": False, "num_register_tokens": 1, "drop_path_rate": 0.5}],
    "dinov3": [
        {"use_gated_mlp": True, "hidden_act": "silu", "drop_path_rate": 0.5},
        {
            "num_register_tokens": 0,
            "key_bias": True,
            "query_bias": False,
            "proj_bias": False,
            "mlp_bias": False,
        },
    ],
    "vilt": [{"qkv_bias": False}],
    "visual-bert": [{"hidden_act": "relu"}],
}


@pytest.mark.parametrize(
    ("family", "options"), [(family, row) for family in FAMILIES for row in OPTIONS.get(family, ())], ids=str
)
def test_options_of_the_config(family, options):
    ours, original, inputs = pair(family, **options)
    assert_same(gradients(ours, inputs), gradients(original, inputs))
    with torch.no_grad():
        assert_same(vitfast.freeze(ours)(**inputs), original(**inputs))
    assert "mish" in str(options) or "one native call" in vitfast.explain(ours)


@pytest.mark.parametrize("family", ["nomic-bert", "eurobert", "albert"])
def test_the_config_says_how_many_layers_run(family):
    ours, original, inputs = pair(family)
    vitfast.freeze(ours)(**inputs)
    ours.config.num_hidden_layers = original.config.num_hidden_layers = 2
    assert_same(ours(**inputs), original(**inputs))


def test_shared_layers_are_packed_once():
    with mock.patch.object(vitfast.ops, "PackedWeight", wraps=vitfast.ops.PackedWeight) as pack:
        vitfast.freeze(build("albert"))
    assert pack.call_count == 6


def test_vilt_draws_the_same_patches():
    ours, original, inputs = pair("vilt")
    inputs = {"input_ids": inputs["input_ids"], "pixel_values": torch.randn(3, 3, 12, 8)}
    inputs["pixel_mask"] = torch.ones(3, 12, 8).tril(2)
    assert_same(gradients(ours, inputs), gradients(original, inputs))


@pytest.mark.parametrize("prepare", [vitfast.fuse, vitfast.freeze])
@torch.no_grad()
def test_decoding_goes_on_from_the_cache_of_a_fused_call(prepare):
    ours, original, inputs = pair("qwen3", "ForCausalLM")
    ids = inputs["input_ids"]
    caches = [model(ids[:, :5])[1] for model in (prepare(ours), original)]
    with pytest.warns(vitfast.FallbackWarning, match="it was given"):
        assert_same(ours(ids[:, 5:], None, None, caches[0]), original(ids[:, 5:], None, None, caches[1]))
    with warnings.catch_warnings(action="ignore", category=vitfast.FallbackWarning):
        assert torch.equal(*(model.generate(ids, max_new_tokens=3) for model in (ours, original)))


def test_a_call_that_returns_a_cache_runs_as_explained():
    ours, _, inputs = pair("qwen3")
    vitfast.freeze(ours, skip_padding=True)
    with mock.patch("vitfast.nn._encode.interpret", side_effect=AssertionError):
        ours(**inputs)
    assert "padding: computed, because a cache" in vitfast.explain(ours)
    ours.config.use_cache = False
    assert "padding: skipped" in vitfast.explain(ours)


@torch.no_grad()
def test_the_room_in_a_static_cache_is_not_taken_for_padding():
    ours, original, inputs = pair("qwen3")
    ids, models = inputs["input_ids"], (vitfast.fuse(ours, skip_padding=True), original)
    mask = torch.ones(len(ids), 1, ids.shape[1], 30).tril().bool()
    with pytest.warns(vitfast.FallbackWarning, match="it was given"):
        assert_same(
            *(model(ids, mask, None, transformers.StaticCache(model.config, 30))[0] for model in models)
        )


@pytest.mark.parametrize("given", [{"is_decoder": True}, {"encoder_hidden_states": torch.ones(3, 2, 32)}])
def test_blips_text_tower_runs_itself_as_a_decoder_or_with_cross_attention(given):
    ours, original, inputs = pair("blip")
    with pytest.warns(vitfast.FallbackWarning, match=f"it was given {next(iter(given))}"):
        found = ours.text_model(inputs["input_ids"], **given)
    assert_same(found[0], original.text_model(inputs["input_ids"], **given)[0])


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
            elif isinstance(getattr(module, "attention_dropout", None), float):
                module.attention_dropout = 0.0
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(gradients(ours, inputs), gradients(original, inputs))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "clip", "siglip", "siglip2", "blip"])
def test_skip_padding_gives_zeros_there(family, frozen):
    ours, original, inputs = pair(family)
    vitfast.fuse(vitfast.freeze(ours) if frozen else ours, skip_padding=True)
    inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    found, expected = (getattr(model, "text_model", model)(**inputs) for model in (ours, original))
    expected.last_hidden_state = expected.last_hidden_state * inputs["attention_mask"][..., None]
    assert_same(found, expected)


HEADS = [
    *((family, "ForSequenceClassification") for family in TEXT_FAMILIES),
    *((family, "ForMaskedLM") for family in TEXT_FAMILIES if family != "qwen3"),
    *(
        ("vilt", head)
        for head in ("ForQuestionAnswering", "ForImageAndTextRetrieval", "ForTokenClassification")
    ),
    *(("visual-bert", head) for head in ("ForVisualReasoning", "ForQuestionAnswering", "ForPreTraining")),
    *((family, "ForImageClassification") for family in ("vit", "deit", "dinov2", "dinov2 with registers")),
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
        layers = [module for module in model.modules() if type(module).__name__.endswith(("Layer", "Block"))]
        layers[len(layers) > 1].register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))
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
