"""Families, fused and not frozen.

Each has the size of its base model, and random weights.
"""

import pytest
import torch
import transformers

import vitfast
from benchmarks.rows import cpu, inference, twin_of
from tests.support.families import FAMILIES, build, inputs_for


def at_full_size(family):
    prefix, sizes = FAMILIES[family]
    changes = {name: value for name, value in sizes.items() if name == "use_swiglu_ffn"}
    if "vocab_size" in sizes and family != "modernbert":
        changes["vocab_size"] = 1000  # a larger table takes long to make, and no longer to read
    config = getattr(transformers, prefix + "Config")(**changes)
    inputs = {"input_ids": torch.randint(3, 1000, (2, 64)), "pixel_values": torch.randn(2, 3, 224, 224)}
    model = getattr(transformers, prefix + "Model")(config).eval()
    return model, {name: inputs[name] for name in inputs_for(family) if name in inputs}


@pytest.mark.parametrize("reach", [cpu(1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(race, tiny, family, reach):
    original, inputs = (build(family), inputs_for(family)) if tiny else at_full_size(family)
    ours, peer = inference(vitfast.fuse(twin_of(original)), inputs), inference(original, inputs)
    race(f"{family}, batch 2 of 64 tokens or 224 pixels", ours, {"transformers": peer}, reach=reach)
