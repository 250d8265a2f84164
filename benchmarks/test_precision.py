"""Accuracy of each precision, on published weights.

Each figure compares a frozen model with transformers in float32, on the inputs of benchmarks/samples.py.
"""

import copy
from functools import partial

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.nn import functional as F

import vitfast
from benchmarks import samples
from benchmarks.peers import onnx_runtime_forms, openvino_for_any_shape
from benchmarks.rows import inference
from benchmarks.test_serving import MINILM, MINILM_ONNX

pytestmark = pytest.mark.cpu_row
NARROW = "bfloat16", "int8"
ENCODERS = (
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "answerdotai/ModernBERT-base",
    "albert/albert-base-v2",
)
PICTURE_ENCODERS = "google/vit-base-patch16-224", "facebook/dinov2-small", "google/siglip-base-patch16-224"


@pytest.fixture(autouse=True)
def real(tiny):
    if tiny:
        pytest.skip("it needs downloads")


def text_batches(name, texts):
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), sorted(texts, key=len)
    return [
        dict(tokenizer(texts[start : start + 16], padding=True, return_tensors="pt"))
        for start in range(0, len(texts), 16)
    ]


def embeddings(work_for, batches):
    """For each input, the sum of its tokens and then its first token."""

    def pooled(batch):
        tokens = work_for(batch)()
        real = tokens * batch["attention_mask"][..., None] if "attention_mask" in batch else tokens
        return torch.stack([real.sum(1), tokens[:, 0]])

    return torch.cat([pooled(batch) for batch in batches], 1)


def int8_peers(batches):
    """NNCF calibrates on 30 texts, which have to be of one length."""
    path, narrow = (
        hf_hub_download(MINILM_ONNX, f"onnx/{name}.onnx") for name in ("model", "model_quantized")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    texts = tokenizer(
        samples.texts(30), padding="max_length", truncation=True, max_length=64, return_tensors="pt"
    )
    return {
        "ONNX Runtime, int8": embeddings(
            lambda batch: onnx_runtime_forms(narrow, batch)["ONNX Runtime"], batches
        ),
        "OpenVINO, int8": embeddings(openvino_for_any_shape(path, dict(texts)), batches),
    }


def record_cosines(record, name, original, batches, inputs, peers=None):
    expected = embeddings(lambda batch: inference(original, batch), batches)
    peers = {peer: F.cosine_similarity(found, expected, dim=2)[0] for peer, found in (peers or {}).items()}
    for precision in NARROW:
        ours = vitfast.freeze(copy.deepcopy(original), precision=precision)
        pooled, first = F.cosine_similarity(embeddings(partial(inference, ours), batches), expected, dim=2)
        label = f"{name.partition('/')[2]}, {precision}: {{}} cosine of {len(pooled)} {{}}"
        for kind, reduce, least in (("mean", torch.mean, 0.998), ("least", torch.min, 0.99)):
            theirs = {peer: reduce(values).item() for peer, values in peers.items() if precision == "int8"}
            record(
                label.format(kind, f"mean-pooled {inputs}"),
                reduce(pooled).item(),
                peers=theirs,
                at_least=least,
            )
        if precision == "int8" and inputs != "texts":
            record(label.format("least", f"{inputs}, at the first token"), first.min().item())


@pytest.mark.parametrize("inputs", ["queries", "texts"])
@pytest.mark.parametrize("name", ENCODERS)
def test_embeddings(record, name, inputs):
    batches = text_batches(name, samples.queries() if inputs == "queries" else samples.texts(256))
    peers = int8_peers(batches) if name == MINILM else None
    record_cosines(record, name, transformers.AutoModel.from_pretrained(name), batches, inputs, peers)


@pytest.mark.parametrize("name", PICTURE_ENCODERS)
def test_picture_embeddings(record, name):
    model = transformers.AutoModel.from_pretrained(name)
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(samples.photos(16), return_tensors="pt")
    batches = [{"pixel_values": part} for part in pixels.pixel_values.split(4)]
    record_cosines(record, name, getattr(model, "vision_model", model), batches, "photos")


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
            text_batches(name, samples.texts(256)),
        )

    def labels(model):
        return torch.cat([inference(model, batch)().argmax(1) for batch in batches])

    expected = labels(original)
    for precision in NARROW:
        found = labels(vitfast.freeze(copy.deepcopy(original), precision=precision))
        share = (found == expected).float().mean().item()
        record(
            f"{name.partition('/')[2]}, {precision}: the same top label, of {len(expected)}", 100 * share, "%"
        )
