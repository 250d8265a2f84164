"""ViT and BERT.

The weights are random, which changes no time.
"""

import copy
import functools
import importlib.util
import re
from functools import partial

import pytest
import torch
import transformers
from transformers.initialization import no_init_weights

from benchmarks import machine
from benchmarks.peers import eager_and_compiled
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, encoder_flops, gpu, readme, skip_emulated_bf16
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


@pytest.fixture(scope="module")
def twins(device, tiny):
    """Ours and transformers' model. They share their weights, and the rows of one family share them."""

    @functools.lru_cache(maxsize=1)
    def make(model_class, dtype):
        sizes = TINY | {"image_size": 32} if tiny else {}
        config = model_class.config_class(num_labels=1000, **sizes)
        original = getattr(transformers, model_class.__name__)(config).to(device, dtype)
        with no_init_weights():
            ours = model_class(copy.deepcopy(config))
        ours.load_state_dict(original.state_dict(), assign=True)
        return ours.to(device), original

    return make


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
        weight_init="skip",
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


def race_models(race, name, ours, peers, inputs, lengths, training, **options):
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
        flops=(encoder_flops(ours.config, lengths, training), ours.dtype),
        check=check if training else None,
        **options,
    )


@pytest.mark.parametrize(
    ("batch", "dtype", "training", "reach", "headline"),
    [
        cpu(4, F32, False, 1.35, None),
        cpu(4, BF16, False, 1.35, None),
        cpu(1, F32, False, None, None),
        cpu(2, F32, True, None, None),
        readme(gpu(256, BF16, False, 1, "ViT-B/16, batch 256, bf16")),
        gpu(256, BF16, True, 1, None),
    ],
)
def test_vit(race, twins, device, tiny, batch, dtype, training, reach, headline):
    skip_emulated_bf16(dtype, device, tiny)
    ours, original = twins(ViTForImageClassification, dtype)
    side = ours.config.image_size
    pixels = torch.randn(1 if tiny else batch, 3, side, side, device=device, dtype=dtype)
    peers = eager_and_compiled("transformers", original, device, on_cpu=bool(reach) and not tiny)
    if reach and importlib.util.find_spec("timm"):
        peers |= eager_and_compiled("timm", timm_twin(original), device)
    lengths = [1 + (side // ours.config.patch_size) ** 2] * len(pixels)
    name = f"ViT-B/16, batch {batch}"
    race_models(race, name, ours, peers, [pixels], lengths, training, reach=reach, headline=headline)


@pytest.mark.parametrize(
    ("batch", "shortest", "longest", "dtype", "training", "reach"),
    [
        readme(cpu(8, 100, 100, F32, True, 0.75)),
        cpu(8, 16, 128, F32, False, None),
        cpu(8, 100, 100, F32, False, None),
        cpu(1, 32, 32, F32, False, None),
        cpu(4, 16, 128, F32, True, None),
        gpu(256, 16, 128, BF16, False, None),
        gpu(256, 16, 128, BF16, True, None),
    ],
)
def test_bert(race, twins, device, tiny, batch, shortest, longest, dtype, training, reach):
    """A batch is padded to its longest text, and no further. `reach` is a share of the multiply-add rate."""
    ours, original = twins(BertForSequenceClassification, dtype)
    lengths = torch.linspace(longest, shortest, 2 if tiny else batch).round()
    mask = torch.arange(longest) < lengths[:, None]
    inputs = [torch.randint(ours.config.vocab_size, mask.shape, device=device), mask.to(device)]
    tokens = longest if shortest == longest else f"{shortest} to {longest}"
    race_models(
        race,
        f"BERT-base classifier, {batch} text{'s' * (batch > 1)} of {tokens} tokens",
        ours,
        eager_and_compiled("transformers", original, device),
        inputs,
        lengths.tolist(),
        training,
        reach_of_floor=reach,
        headline="BERT-base, forward + backward, 8 x 100 tokens" if reach else None,
    )


@pytest.mark.parametrize("reach", [cpu(1.8 if machine.has_amx() else 1.3)])
def test_bert_under_autocast(race, twins, tiny, reach):
    skip_emulated_bf16(BF16, "cpu", tiny)
    ours, original = twins(BertForSequenceClassification, F32)
    inputs = [torch.randint(ours.config.vocab_size, (2 if tiny else 8, 100))]

    def in_bf16(model):
        with torch.autocast("cpu", BF16):
            logits = model(*inputs).logits
        logits.logsumexp(dim=1).mean().backward()
        model.zero_grad()
        return logits.detach()

    def check():
        assert_agree(in_bf16(ours.eval()), in_bf16(original.eval()))
        ours.train(), original.train()

    race(
        "BERT-base classifier, 8 texts of 100 tokens, forward + backward, under bf16 autocast",
        partial(in_bf16, ours),
        {"transformers": partial(in_bf16, original)},
        reach=reach,
        flops=(encoder_flops(ours.config, [100] * 8, training=True), BF16),
        check=check,
    )
