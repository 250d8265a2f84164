"""OSCAR+.

The peer is the same network on transformers' BERT, run as the original runs it: on every padded position, and
in decoding on every position again at each step. The weights are random, which changes no time.
"""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import vitfast
from benchmarks import machine
from benchmarks.peers import eager_and_compiled
from benchmarks.race import Entry
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, encoder_flops, gpu, readme
from vitfast._bench.measure import assert_agree
from vitfast.oscar import BertConfig, BertForImageCaptioning, ImageBertForSequenceClassification
from vitfast.oscar._decoding.search import Search, beam_search

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
REGIONS = {"img_feature_dim": 2054, "use_img_layernorm": 1, "img_layer_norm_eps": 1e-12}
PAD, BOS, EOS, MASK = 0, 101, 102, 103
BEAMS, FIRST_TAG = 5, 40


class OnTransformers(nn.Module):
    """It shares the parameters of our encoder."""

    def __init__(self, ours):
        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(**ours.config.to_dict()))
        for name, _ in list(self.bert.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            setattr(self.bert.get_submodule(owner), attribute, ours.get_parameter(name))
        self.regions = nn.Sequential(ours.img_embedding, ours.LayerNorm, ours.dropout)
        self.to(ours.img_embedding.weight.device)

    def forward(self, input_ids, token_type_ids, attention_mask, img_feats, position_ids=None):
        text = self.bert.embeddings(input_ids, token_type_ids, position_ids)
        mask = attention_mask[:, None, None] if attention_mask.dim() == 2 else attention_mask[:, None]
        return self.bert.encoder(torch.cat([text, self.regions(img_feats)], dim=1), mask)[0]


class VqaOnTransformers(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.encoder = OnTransformers(ours.bert)
        self.head = nn.Sequential(self.encoder.bert.pooler, ours.dropout, ours.classifier)

    def forward(self, labels, **inputs):
        logits = self.head(self.encoder(**inputs))
        return F.binary_cross_entropy_with_logits(logits, labels) * labels.shape[1], logits


@pytest.mark.parametrize(
    ("batch", "dtype", "training", "reach"),
    [
        readme(cpu(8, F32, False, 3.2)),
        cpu(8, F32, True, 3.2),
        gpu(256, BF16, False, None),
        gpu(256, BF16, True, 2),
    ],
)
def test_vqa(race, tiny, batch, dtype, training, reach):
    config = BertConfig(**REGIONS, **(TINY if tiny else {}), num_labels=3129, loss_type="bce")
    config.hidden_dropout_prob, count = 0.3, 2 if tiny else batch
    ours = ImageBertForSequenceClassification(config).to(race.device, dtype)
    peer = VqaOnTransformers(ours)
    words, regions = (torch.linspace(*ends, count).round()[:, None] for ends in ((28, 82), (18, 50)))
    inputs = {
        "input_ids": torch.randint(1, config.vocab_size, (count, 128)),
        "token_type_ids": (torch.arange(128) >= 10).long().repeat(count, 1),
        "attention_mask": torch.cat([torch.arange(128) < words, torch.arange(50) < regions], dim=1),
        "img_feats": torch.rand(count, 50, 2054).to(dtype),
        "labels": (torch.rand(count, 3129) < 1e-3).to(dtype),
    }
    inputs = {name: value.to(race.device) for name, value in inputs.items()}

    def step(model):
        with torch.set_grad_enabled(model.training):
            loss, logits = model(**inputs)
        if model.training:
            loss.backward()
            model.zero_grad()
        return logits.detach()

    def check():  # dropout makes the timed answers differ
        assert_agree(step(ours.eval()), step(peer.eval()))
        ours.train(), peer.train()

    peers = eager_and_compiled("transformers", peer.train(training), race.device)
    race(
        f"VQA, {batch} x (128 + 50) positions in the original's layout, half of them padding, "
        f"{'forward + backward' if training else 'inference'}, {SHORT_NAMES[dtype]}",
        partial(step, ours.train(training)),
        {name: partial(step, model) for name, model in peers.items()},
        reach=reach,
        headline=f"OSCAR+ VQA, batch {batch}, half padding" if dtype == F32 and not training else None,
        flops=(encoder_flops(config, inputs["attention_mask"].sum(1).tolist(), training), dtype),
        check=check if training else None,
    )


def encode_again(model, encoder, inputs, slots, prefixes, parents):
    """The original's step: every beam from the first step on, and logits for all of the text."""
    images, live, length = prefixes.shape
    prefixes = prefixes.expand(-1, BEAMS, -1)
    every = torch.arange(inputs["attention_mask"].shape[1], device=prefixes.device)
    kept = torch.cat([every[: length + 1], every[slots:]])
    text = kept[: -inputs["img_feats"].shape[1]]
    shared = inputs["input_ids"][:, slots:], inputs["token_type_ids"][:, text], inputs["img_feats"]
    mask = inputs["attention_mask"][:, kept][:, :, kept]
    tags, types, regions, mask = (x.repeat_interleave(BEAMS, dim=0) for x in (*shared, mask))
    ids = torch.cat([F.pad(prefixes.flatten(0, 1), (0, 1), value=MASK), tags], dim=1)
    hidden = encoder(ids, types, mask, regions, (text + (FIRST_TAG - slots) * (text >= slots))[None])
    return model.cls(hidden[:, : len(text)])[:, length].unflatten(0, (images, BEAMS))[:, :live]


def captioning(tiny, images, device, dtype):
    count, slots = (1, 4) if tiny else (images, 20)
    config = BertConfig(**REGIONS, **(TINY if tiny else {}), tie_weights=True)
    model = BertForImageCaptioning(config).to(device, dtype).eval()
    model.cls.predictions.bias[EOS] = -30  # so that every caption has all its tokens
    mask = torch.ones(count, slots + 80, slots + 80, dtype=torch.bool)
    mask[:, :, :slots] = False
    mask[:, :slots, :slots] = torch.ones(slots, slots).tril()
    inputs = {
        "input_ids": torch.randint(1000, config.vocab_size, (count, slots + 30)),
        "token_type_ids": (torch.arange(slots + 30) >= slots).long().repeat(count, 1),
        "attention_mask": mask,
        "img_feats": torch.rand(count, 50, 2054).to(dtype),
    }
    return model, {name: value.to(device) for name, value in inputs.items()}, slots


@pytest.mark.parametrize(
    ("images", "dtype", "reach"),
    [cpu(1, F32, 18 if machine.is_xeon() else 35), gpu(64, BF16, 10)],
)
@torch.no_grad()
def test_captions(race, tiny, images, dtype, reach):
    model, inputs, slots = captioning(tiny, images, race.device, dtype)
    config, count = model.config, len(inputs["input_ids"])
    step = partial(encode_again, model, OnTransformers(model.bert).eval(), inputs, slots)
    start = torch.full((count, 1, 1), BOS, device=race.device)
    search = Search(step, start, slots, PAD, (EOS,), False, 1.0, 0, 1.0, 1.0)

    def answer(ids, scores):  # in half precision, rounding decides between a random model's tokens
        return (ids, scores) if dtype == F32 else scores.to(dtype)

    def generate(captioner):
        return answer(*captioner.generate(**inputs, max_length=slots, num_beams=BEAMS, add_od_labels=True))

    layers = sum(param.nbytes for param in model.bert.encoder.parameters())
    floor = {
        "flops": (encoder_flops(config, [80, *[2] * BEAMS * (slots - 2)] * count), dtype),
        "traffic": slots * (layers + model.cls.predictions.decoder.weight.nbytes),
    }
    name = f"Captions, {images} image{'s' * (images > 1)}, 5 beams, 20 tokens"

    def frozen(precision):
        return partial(generate, vitfast.freeze(copy.deepcopy(model), precision=precision))

    exact = [
        Entry(f"{name}, {SHORT_NAMES[dtype]}, frozen", frozen(None), reach=reach, **floor),
        Entry(f"{name}, {SHORT_NAMES[dtype]}", partial(generate, model), **floor),
    ]
    precisions = {"bf16": "bfloat16", "int8": "int8"} if dtype == F32 else {}
    narrow = [Entry(f"{name}, {short}, frozen", frozen(long)) for short, long in precisions.items()]

    def peer():
        return answer(*beam_search(search, BEAMS, 1, 1.0))

    def check():
        expected = peer()
        for entry in exact:
            assert_agree(entry.work(), expected)
        for entry in narrow:  # rounding decides between a random model's tokens
            torch.testing.assert_close(entry.work()[1], expected[1], rtol=0.02, atol=0)

    race.together(exact + narrow, {"transformers, encoding again": peer}, check=check)
