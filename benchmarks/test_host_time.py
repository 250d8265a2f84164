"""Host time.

The inputs are tiny, so that only the overhead of a call is left.
"""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional as F
from torchvision.ops import nms

import vitfast
from benchmarks.rows import cpu, gpu, inference, twin_of
from tests.support.families import FAMILIES, LAYERS, build, inputs_for
from vitfast import ops


@pytest.mark.parametrize("reach", [cpu(0.7), gpu(1)])
def test_attention(race, device, reach):
    qkv = torch.randn(3, 1, 2, 4, 16, device=device).unbind()
    peers = {"SDPA": partial(F.scaled_dot_product_attention, *qkv)}
    race("`attention`, 1 x 2 x 4 x 16", partial(ops.attention, *qkv), peers, reach=reach, threads=1)


@pytest.mark.parametrize("reach", [cpu(0.5), gpu(0.6)])
def test_add_layer_norm(race, device, reach):
    x, residual, weight, bias = *torch.randn(2, 4, 32, device=device), *torch.randn(2, 32, device=device)
    peers = {"add, then `layer_norm`": lambda: F.layer_norm(x + residual, (32,), weight, bias)}
    race(
        "`add_layer_norm`, 4 x 32",
        lambda: ops.add_layer_norm(x, residual, weight, bias),
        peers,
        reach=reach,
        threads=1,
    )


@pytest.mark.parametrize("reach", [cpu(2)])
def test_nms(race, reach):
    corners = torch.rand(8, 2)
    problem = torch.cat([corners, corners + 1], 1), torch.rand(8), 0.5
    race(
        "`nms`, 8 boxes",
        partial(ops.nms, *problem),
        {"torchvision": partial(nms, *problem)},
        reach=reach,
        threads=1,
    )


@pytest.mark.parametrize(
    ("way", "reach"), [cpu("fused", 10), cpu("frozen", 12), cpu("forward + backward", 2.5)]
)
def test_bert(race, way, reach):
    config = transformers.BertConfig(**LAYERS | {"num_hidden_layers": 12, "vocab_size": 50})
    original, inputs = transformers.BertModel(config).eval(), {"input_ids": torch.randint(50, (2, 4))}
    ours = vitfast.freeze(copy.deepcopy(original)) if way == "frozen" else vitfast.fuse(twin_of(original))

    def step(model, parameters):
        (hidden := model(**inputs)[0]).sum().backward()
        for parameter in parameters:  # as an optimizer does. The model's `zero_grad` would walk its modules
            parameter.grad = None
        return hidden.detach()

    ours, peer = (
        partial(step, model, [*model.parameters()]) if "backward" in way else inference(model, inputs)
        for model in (ours, original)
    )
    race(
        f"BERT, 12 layers of width 32, 2 x 4 tokens, {way}",
        ours,
        {"transformers": peer},
        reach=reach,
        threads=1,
    )


@pytest.mark.parametrize("reach", [cpu(1.3)])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(race, family, reach):
    original, inputs = build(family), inputs_for(family)
    ours, peer = inference(vitfast.fuse(twin_of(original)), inputs), inference(original, inputs)
    race(f"{family}, 3 layers of width 32, fused", ours, {"transformers": peer}, reach=reach, threads=1)
