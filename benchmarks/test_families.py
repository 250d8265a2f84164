"""Families, fused and not frozen.

Each has the size of its base model, and random weights.
"""

import pytest
import torch
import transformers

import vitfast
from benchmarks.rows import cpu, inference, twin_of
from tests.support.families import FAMILIES, build, inputs_for

# Sizes for the families whose default config is not that of a base model.
BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
SIZES = {
    "albert": BASE,
    "jina-v3": BASE,
    "dinov3": BASE,
    "qwen3": BASE | {"num_key_value_heads": 6, "head_dim": 64},
    "dinov2 with registers": {"use_swiglu_ffn": True},
}


def at_full_size(family):
    prefix, _ = FAMILIES[family]
    config = getattr(transformers, prefix + "Config")(**SIZES.get(family, {}))
    for tower in (config, getattr(config, "text_config", None)):
        if hasattr(tower, "vocab_size"):  # a larger table takes long to make, and no longer to read
            tower.vocab_size, tower.pad_token_id = 1000, 1
    inputs = {"input_ids": torch.randint(3, 1000, (2, 64)), "pixel_values": torch.randn(2, 3, 224, 224)}
    inputs |= {"image_embeds": torch.randn(2, 145, 768), "visual_embeds": torch.randn(2, 36, 512)}
    if family == "vilt":
        inputs |= {"input_ids": inputs["input_ids"][:, :40], "pixel_mask": torch.ones(2, 145)}
    elif family == "siglip2":
        inputs |= {"pixel_values": torch.randn(2, 196, 768), "spatial_shapes": torch.full((2, 2), 14)}
        inputs |= {"pixel_attention_mask": torch.ones(2, 196)}
    elif family == "blip":
        config.vision_config.image_size = 224
    model = getattr(transformers, prefix + "Model")(config).eval()
    return model, {name: inputs[name] for name in inputs_for(family) if name in inputs}


@pytest.mark.parametrize("reach", [cpu(1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(race, tiny, family, reach):
    original, inputs = (build(family), inputs_for(family)) if tiny else at_full_size(family)
    ours, peer = inference(vitfast.fuse(twin_of(original)), inputs), inference(original, inputs)
    race(f"{family}, batch 2 of 64 tokens or 224 pixels", ours, {"transformers": peer}, reach=reach)
