"""ViT and BERT.

The weights are random, which changes no time.
"""

from functools import partial

import pytest
import torch
import transformers

from benchmarks.peers import eager_and_compiled
from benchmarks.race import assert_agree
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, gpu
from vitfast.bert import BertForSequenceClassification
from vitfast.vit import ViTForImageClassification

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def race_models(race, name, model_class, config, inputs, dtype, training, reach):
    original = getattr(transformers, model_class.__name__)(config).to(race.device, dtype)
    ours = model_class(config).to(race.device, dtype)
    ours.load_state_dict(original.state_dict())
    inputs = {
        key: x.to(race.device, dtype if x.is_floating_point() else x.dtype) for key, x in inputs.items()
    }

    def step(model):
        with torch.set_grad_enabled(model.training):
            output = model(**inputs)
        if model.training:
            output.loss.backward()
            model.zero_grad()
        return output.logits.detach()

    def check():
        assert_agree(step(ours.eval()), step(original.eval()))
        ours.train(training), original.train(training)

    peers = eager_and_compiled("transformers", original.train(training), race.device)
    race(
        f"{name}, {'forward + backward' if training else 'inference'}, {SHORT_NAMES[dtype]}",
        partial(step, ours.train(training)),
        {peer: partial(step, model) for peer, model in peers.items()},
        reach=reach,
        check=check,
    )


@pytest.mark.parametrize(
    ("batch", "dtype", "training", "reach"),
    [
        cpu(4, F32, False, 1.1),
        cpu(4, BF16, False, 1.2),
        cpu(1, F32, False, None),
        cpu(2, F32, True, None),
        gpu(256, BF16, False, 1),
        gpu(256, BF16, True, 1),
    ],
)
def test_vit(race, tiny, batch, dtype, training, reach):
    config = transformers.ViTConfig(num_labels=1000, **(TINY | {"image_size": 32} if tiny else {}))
    count, side = 1 if tiny else batch, config.image_size
    inputs = {"pixel_values": torch.randn(count, 3, side, side), "labels": torch.randint(1000, (count,))}
    race_models(
        race, f"ViT-B/16, batch {batch}", ViTForImageClassification, config, inputs, dtype, training, reach
    )


@pytest.mark.parametrize(
    ("batch", "dtype", "training"),
    [cpu(8, F32, False), cpu(4, F32, True), gpu(256, BF16, False), gpu(256, BF16, True)],
)
def test_bert(race, tiny, batch, dtype, training):
    config, count = transformers.BertConfig(**(TINY if tiny else {})), 2 if tiny else batch
    inputs = {
        "input_ids": torch.randint(config.vocab_size, (count, 128)),
        "attention_mask": torch.arange(128) < torch.linspace(16, 112, count)[:, None],
        "labels": torch.randint(2, (count,)),
    }
    name = f"BERT-base classifier, {batch} x 128 tokens, half of them padding"
    race_models(race, name, BertForSequenceClassification, config, inputs, dtype, training, None)
