"""`attn_implementation="vitfast"` is right, or refused by name, in each family that can be built tiny."""

import copy
import inspect
from collections import defaultdict

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING, MODEL_MAPPING_NAMES

import vitfast

pytestmark = pytest.mark.filterwarnings("ignore")

# By the end of a setting's name. The first that matches holds.
TINY = {
    ("key_value_heads", "attention_heads", "num_heads", "n_head", "n_heads"): 2,
    ("head_dim", "d_kv", "rotary_dim", "lora_rank", "head_size"): 16,
    ("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "emb_dim", "hidden_dim"): 32,
    (
        "intermediate_size",
        "ffn_dim",
        "d_ff",
        "n_inner",
        "projection_dim",
        "dim_ff",
        "mlp_dim",
        "projection_size",
    ): 32,
    ("hidden_layers", "coder_layers", "num_layers", "n_layer", "n_layers", "depth"): 2,
    ("local_experts", "routed_experts", "num_experts"): 4,
    ("experts_per_tok", "moe_k"): 2,
    ("n_group", "topk_group"): 1,
    ("sliding_window",): 4,
    ("source_positions",): 10,
    ("image_size",): 224,
    ("vocab_size", "vocab_size_per_layer_input"): 99,
    ("token_id",): 1,
}
UNSET = "head_dim", "num_key_value_heads", "vocab_size", "num_experts_per_tok", "n_routed_experts"
MOST_PARAMETERS = 6_000_000
MASK = torch.arange(9) < torch.tensor([[9], [4]])


def shrink(config):
    layers, settings = getattr(config, "num_hidden_layers", None), vars(config)
    for name, value in list(settings.items()):
        size = next((size for ends, size in TINY.items() if name.endswith(ends)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif size and (type(value) is int or (value is None and name in UNSET)):
            settings[name] = size if value is None else min(value, size)
        elif name.endswith("layer_types") and isinstance(value, list) and len(value) == layers:
            settings[name] = [value[0], value[-1]]
        elif name == "conv_dim":
            settings[name] = [8] * len(value)
        elif name == "rope_parameters" and value and "mrope_section" in value:
            value["mrope_section"] = [2, 3, 3]
    return config


def build(config, implementation, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModel.from_config(
            copy.deepcopy(config), attn_implementation=implementation
        ).eval()


def calls_of(model):
    """Each call's arguments, and which tokens count. A text is given with padding, and with no mask."""
    names, config = inspect.signature(model.forward).parameters, model.config
    ids, arguments = torch.randint(3, 30, MASK.shape), {}
    vision = getattr(config, "vision_config", config)
    if "pixel_values" in names and ("input_ids" not in names or hasattr(model, "logit_scale")):
        side = side if type(side := getattr(vision, "image_size", None)) is int else 64
        arguments["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), side, side)
    if "decoder_input_ids" in names:
        arguments["decoder_input_ids"] = ids.flip(0)
    if "input_features" in names and "input_ids" not in names:
        bins, frames = getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 0)
        return [arguments | {"input_features": torch.randn((2, bins, frames) if frames else (2, 40, bins))}]
    if "input_ids" in names:
        return [arguments | {"input_ids": ids, "attention_mask": MASK.long()}, arguments | {"input_ids": ids}]
    if "input_values" in names:
        return [arguments | {"input_values": torch.randn(2, 2000)}]
    return [arguments]


@torch.no_grad()
def answers(model, calls):
    results = []
    for arguments in calls:
        torch.manual_seed(0)  # some families hide random patches
        outputs = [x for x in tree_leaves(dict(model(**arguments))) if isinstance(x, torch.Tensor)]
        results += [x[MASK] if x.shape[:2] == MASK.shape else x for x in outputs]
    return results


def verdict(family):
    try:
        config = shrink(transformers.AutoConfig.for_model(family))
        if not isinstance(MODEL_MAPPING[type(config)], tuple) and "timm" in str(config).lower():
            return "not built"  # it would download
        build(config, "vitfast", "meta")
    except Exception as error:
        return "refused" if "'vitfast'" in str(error) else "not built"
    try:
        if sum(weight.numel() for weight in build(config, "eager", "meta").parameters()) > MOST_PARAMETERS:
            return "not built"
        model = build(config, "eager")
        expected = answers(model, calls := calls_of(model))
        assert all(x.isfinite().all() for x in expected[:1])
    except Exception:
        return "not built"
    try:
        found = answers(build(config, "vitfast"), calls)
    except ValueError as error:
        return "refused" if "'vitfast'" in str(error) else f"wrong: {error}"
    # In a few families, transformers' own SDPA differs from its eager attention.
    return (
        "right" if agree(found, expected) or agree(found, answers(build(config, "sdpa"), calls)) else "wrong"
    )


def agree(found, expected):
    pairs = zip(found, expected, strict=True)
    return all(torch.allclose(*pair, atol=2e-5, rtol=1e-4, equal_nan=True) for pair in pairs)


@pytest.mark.slow
def test_every_family_is_right_or_refused(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    vitfast.register_attention()
    families = defaultdict(set)
    for family in MODEL_MAPPING_NAMES:
        families[verdict(family)].add(family)
    right, refused, _ = (families.pop(name) for name in ("right", "refused", "not built"))
    assert not families
    assert {"albert", "bart", "beit", "clip", "gpt2", "llama", "mistral", "wav2vec2"} <= right
    assert {"bloom", "megatron-bert", "mpnet"} <= refused
    assert len(right) > len(refused)


def test_a_static_cache_keeps_its_causality():
    vitfast.register_attention()
    config, ids = shrink(transformers.LlamaConfig()), torch.randint(3, 30, (1, 5))
    results = []
    for implementation in ("vitfast", "eager"):
        model, cache = build(config, implementation), transformers.StaticCache(config, max_cache_len=12)
        with torch.no_grad():
            results.append([model(part, past_key_values=cache)[0] for part in ids.split([3, 1, 1], dim=1)])
    torch.testing.assert_close(*results)


def test_a_model_that_is_already_built_is_refused_too():
    vitfast.register_attention()
    model = build(shrink(transformers.LlamaConfig()), "eager")
    model.__class__ = type("Own", (type(model),), {"_supports_sdpa": False})
    model._can_set_attn_implementation = lambda: True
    with pytest.raises(ValueError, match="'vitfast' cannot serve Own"):
        model.set_attn_implementation("vitfast")
