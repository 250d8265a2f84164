"""Accuracy of each precision, on published weights.

Each figure compares a frozen model with transformers in float32, on the inputs of benchmarks/samples.py.
"""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.nn import functional as F

import vitfast
from benchmarks import samples
from benchmarks.peers import onnx_runtime_forms
from benchmarks.rows import inference, twin_of
from benchmarks.test_serving import MINILM, MINILM_ONNX

pytestmark = pytest.mark.cpu_row
NARROW = "bfloat16", "int8"
ENCODERS = (
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "google-bert/bert-base-uncased",
)


@pytest.fixture(autouse=True)
def real(tiny):
    if tiny:
        pytest.skip("it needs downloads")


def text_batches(name, count=256):
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), sorted(samples.texts(count), key=len)
    return [
        dict(tokenizer(texts[start : start + 16], padding=True, return_tensors="pt"))
        for start in range(0, count, 16)
    ]


def embeddings(work_for, batches):
    return torch.cat([(work_for(batch)() * batch["attention_mask"][..., None]).sum(1) for batch in batches])


@pytest.mark.parametrize("name", ENCODERS)
def test_embeddings(record, name):
    original, batches = transformers.AutoModel.from_pretrained(name), text_batches(name)
    expected, peers = embeddings(lambda batch: inference(original, batch), batches), {}
    if name == MINILM:
        path = hf_hub_download(MINILM_ONNX, "onnx/model_quantized.onnx")
        found = embeddings(lambda batch: onnx_runtime_forms(path, batch)["ONNX Runtime"], batches)
        peers["ONNX Runtime, int8"] = F.cosine_similarity(found, expected)
    for precision in NARROW:
        ours = vitfast.freeze(twin_of(original), precision=precision)
        cosines = F.cosine_similarity(
            embeddings(lambda batch, ours=ours: inference(ours, batch), batches), expected
        )
        for kind, reduce, least in (("mean", torch.mean, 0.998), ("least", torch.min, 0.99)):
            theirs = {peer: reduce(values).item() for peer, values in peers.items() if precision == "int8"}
            label = f"{name.partition('/')[2]}, {precision}: {kind} cosine of 256 mean-pooled texts"
            record(label, reduce(cosines).item(), peers=theirs, at_least=least)


@pytest.mark.parametrize(
    "name", ["google/vit-base-patch16-224", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
)
def test_top_label(record, name):
    if "vit" in name:
        original = transformers.AutoModelForImageClassification.from_pretrained(name)
        pixels = transformers.ViTImageProcessorPil.from_pretrained(name)(
            samples.photos(100), return_tensors="pt"
        )
        batches = [{"pixel_values": part} for part in pixels.pixel_values.split(4)]
    else:
        original, batches = (
            transformers.AutoModelForSequenceClassification.from_pretrained(name),
            text_batches(name),
        )

    def labels(model):
        return torch.cat([inference(model, batch)().argmax(1) for batch in batches])

    expected = labels(original)
    for precision in NARROW:
        share = (
            (labels(vitfast.freeze(twin_of(original), precision=precision)) == expected).float().mean().item()
        )
        record(
            f"{name.partition('/')[2]}, {precision}: the same top label, of {len(expected)}", 100 * share, "%"
        )
