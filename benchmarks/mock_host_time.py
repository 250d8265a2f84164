"""The half of test_mock_gpu.py that runs on the mock GPU. It prints each work's microseconds as JSON.

No kernel runs there, so what is timed is the host's own work: ours, torch's and Triton's, up to the driver.
"""

import itertools
import json
import statistics
import time
from functools import partial

import torch
import transformers
from torch.nn import functional as F

from tests.support.mock_gpu import device
from vitfast import bert, ops, vit

ROUNDS, SECONDS_PER_SAMPLE = 31, 5e-3
BATCHES = 400  # more than either side gets through, or than any cache of shapes holds


def works(**sizes):
    """Ours and the peer's, by name. `sizes` change ViT-B/16 and BERT-base."""
    config = transformers.ViTConfig(**sizes)
    width, heads, side = config.hidden_size, config.num_attention_heads, config.image_size
    tokens = 1 + (side // config.patch_size) ** 2
    qkv = [_empty(2, tokens, heads, width // heads).transpose(1, 2) for _ in range(3)]
    mask = _empty(2, 1, 1, tokens).bool()
    x, residual, gain, shift = (_empty(*shape) for shape in [(2 * tokens, width)] * 2 + [(width,)] * 2)
    models = [_unfilled(package.ViTForImageClassification, config) for package in (vit, transformers)]
    _without_convolution(models[1])
    pixels = _empty(2, 3, side, side)
    config = transformers.BertConfig(**sizes)
    texts = [_unfilled(package.BertForSequenceClassification, config) for package in (bert, transformers)]
    batches = [*map(padded_batch, range(BATCHES))]
    return {
        "attention": [partial(op, *qkv, mask) for op in (ops.attention, F.scaled_dot_product_attention)],
        "add_layer_norm": [
            lambda: ops.add_layer_norm(x, residual, gain, shift),
            lambda: F.layer_norm(x + residual, (width,), gain, shift),
        ],
        "inference": [partial(_infer, model, pixels) for model in models],
        "training": [partial(_train, model, pixels) for model in models],
        "texts, inference": [partial(_on_next, itertools.cycle(batches), _infer, model) for model in texts],
        "texts, training": [partial(_on_next, itertools.cycle(batches), _train, model) for model in texts],
    }


def padded_batch(number):
    """Token ids and their mask, with the mask's values for the host. Each has a token count of its own."""
    longest = 40 + number // 8
    shortfall = torch.tensor([0, 9, 9, 9, 9, 9, 9, 9 + number % 8])
    mask = torch.arange(longest) < longest - shortfall[:, None]
    return torch.zeros(mask.shape, dtype=torch.int64, device="cuda"), mask.long().cuda(), mask


def _on_next(batches, step, model):
    ids, mask, on_host = next(batches)
    device.read_back(on_host)
    step(model, ids, mask)


def microseconds(pair, rounds=ROUNDS):
    """Each side's median. The two take turns, on this thread's clock, which other work hardly moves."""
    for work in pair * 2:
        work()
    calls = 1 + int(SECONDS_PER_SAMPLE / max(_seconds(work, 1) for work in pair))
    samples = [[_seconds(work, calls) for work in pair] for _ in range(rounds)]
    return [1e6 * statistics.median(side) for side in zip(*samples, strict=True)]


def measure(rounds=ROUNDS, **sizes):
    with device.dry(), torch.autograd.set_multithreading_enabled(False):  # backward is on this clock too
        return {name: microseconds(pair, rounds) for name, pair in works(**sizes).items()}


def _seconds(work, calls):
    start = time.thread_time()
    for _ in range(calls):
        work()
    return (time.thread_time() - start) / calls


def _empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda")


def _unfilled(kind, config):
    with torch.device("meta"):
        model = kind(config).bfloat16()
    return model.to_empty(device="cuda")


def _without_convolution(model):
    """The mock has no cuDNN, and torch's own convolution is slower on the host, so the peer pays for none."""
    patches = model.vit.embeddings.patch_embeddings.projection
    size = patches.kernel_size[0]
    patches.forward = lambda x: x.new_empty(len(x), patches.out_channels, *[x.shape[2] // size] * 2)


def _infer(model, *inputs):
    if model.training:
        model.eval()
    with torch.no_grad():
        model(*inputs)


def _train(model, *inputs):
    if not model.training:
        model.train()
    model(*inputs).logits.sum().backward()
    model.zero_grad()


if __name__ == "__main__":
    print(json.dumps(measure()))
