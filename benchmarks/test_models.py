"""ViT and BERT.

The weights are random, which changes no time.
"""

import importlib.util
import re
from functools import partial

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import vitfast
from benchmarks.peers import eager_and_compiled, openvino_form
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, gpu
from vitfast._bench.measure import assert_agree
from vitfast.bert import BertForSequenceClassification
from vitfast.vit import ViTForImageClassification

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TIMM_NAMES = {
    r"^vit\.(embeddings\.)?": "",
    "position_embeddings": "pos_embed",
    r"patch_embeddings\.projection": "patch_embed.proj",
    "layers": "blocks",
    r"attention\.q_proj": "attn.qkv",
    r"attention\.o_proj": "attn.proj",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "classifier": "head",
}


def twins(model_class, config, device, dtype):
    original = getattr(transformers, model_class.__name__)(config).to(device, dtype)
    ours = model_class(config).to(device, dtype)
    ours.load_state_dict(original.state_dict())
    return ours, original


def timm_twin(model):
    from timm.models import VisionTransformer

    config, theirs, weights = model.config, model.state_dict(), {}
    for name, weight in theirs.items():
        if "q_proj" in name:
            weight = torch.cat([theirs[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        for pattern, replacement in TIMM_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if "_proj" not in name:
            weights[name] = weight
    twin = VisionTransformer(
        config.image_size,
        embed_dim=config.hidden_size,
        depth=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        mlp_ratio=config.intermediate_size / config.hidden_size,
        norm_layer=partial(torch.nn.LayerNorm, eps=config.layer_norm_eps),
    )
    twin.load_state_dict(weights)
    return twin.to(model.device, model.dtype)


def step(model, inputs):
    with torch.set_grad_enabled(model.training):
        output = model(*inputs)
    logits = getattr(output, "logits", output)
    if model.training:
        logits.logsumexp(dim=1).mean().backward()
        model.zero_grad()
    return logits.detach()


def needed_flops(ours, inputs, dtype):
    """Of the products that some result depends on."""
    with vitfast.backend("reference"), FlopCounterMode(display=False) as counter:
        step(ours, inputs)
    return counter.get_total_flops(), dtype


def race_models(race, name, ours, peers, inputs, training, **options):
    def check():
        expected = step(ours.eval(), inputs)
        for model in peers.values():
            assert_agree(expected, step(model.eval(), inputs))
        for model in (ours, *peers.values()):
            model.train(training)

    for model in (ours, *peers.values()):
        model.train(training)
    race(
        f"{name}, {'forward + backward' if training else 'inference'}, {SHORT_NAMES[ours.dtype]}",
        partial(step, ours, inputs),
        {peer: partial(step, model, inputs) for peer, model in peers.items()},
        flops=needed_flops(ours, inputs, ours.dtype),
        check=check if training else None,
        **options,
    )


def vit_and_pixels(device, tiny, batch, dtype):
    config = transformers.ViTConfig(num_labels=1000, **(TINY | {"image_size": 32} if tiny else {}))
    side = config.image_size
    pixels = torch.randn(1 if tiny else batch, 3, side, side, device=device, dtype=dtype)
    return *twins(ViTForImageClassification, config, device, dtype), pixels


@pytest.mark.parametrize(
    ("batch", "dtype", "training", "threads", "reach"),
    [
        cpu(4, F32, False, None, 1.1),
        cpu(4, BF16, False, None, 1.2),
        cpu(1, F32, False, None, None),
        cpu(1, F32, False, 1, None),
        cpu(12, F32, False, None, None),
        cpu(2, F32, True, None, None),
        gpu(256, BF16, False, None, 1),
        gpu(256, BF16, True, None, 1),
    ],
)
def test_vit(race, device, tiny, batch, dtype, training, threads, reach):
    ours, original, pixels = vit_and_pixels(device, tiny, batch, dtype)
    peers = eager_and_compiled("transformers", original, device, on_cpu=bool(reach) and not tiny)
    if reach and importlib.util.find_spec("timm"):
        peers |= eager_and_compiled("timm", timm_twin(original), device)
    race_models(
        race, f"ViT-B/16, batch {batch}", ours, peers, [pixels], training, reach=reach, threads=threads
    )


@pytest.mark.parametrize(("batch", "dtype", "reach"), [cpu(4, F32, 1), cpu(4, BF16, 1), cpu(1, F32, None)])
def test_frozen_vit(race, tiny, batch, dtype, reach):
    ours, original, pixels = vit_and_pixels("cpu", tiny, batch, F32)
    openvino = openvino_form(original.eval(), pixels, dtype)
    ours, narrow = vitfast.freeze(ours.to(dtype)), pixels.to(dtype)
    race(
        f"ViT-B/16 after `freeze`, batch {batch}, inference, {SHORT_NAMES[dtype]}",
        partial(step, ours, [narrow]),
        {"OpenVINO": lambda: openvino().to(dtype)},
        reach=reach,
        flops=needed_flops(ours, [narrow], dtype),
    )


@pytest.mark.parametrize(
    ("batch", "padding", "dtype", "training"),
    [
        *(cpu(8, padding, F32, False) for padding in (50, 0, 25, 75)),
        cpu(1, 75, F32, False),
        cpu(4, 50, F32, True),
        gpu(256, 50, BF16, False),
        gpu(256, 50, BF16, True),
    ],
)
def test_bert(race, device, tiny, batch, padding, dtype, training):
    config, count = transformers.BertConfig(num_labels=100, **(TINY if tiny else {})), 2 if tiny else batch
    ours, original = twins(BertForSequenceClassification, config, device, dtype)
    spread = min(padding, 100 - padding) * (2 * (torch.arange(count) + 0.5) / count - 1)
    mask = torch.arange(128) < 1.28 * (100 - padding + spread[:, None])
    inputs = [torch.randint(config.vocab_size, (count, 128), device=device), mask.to(device)]
    name = f"BERT-base classifier, {batch} x 128 tokens, {padding}% padding"
    race_models(race, name, ours, eager_and_compiled("transformers", original, device), inputs, training)
