"""Frozen models.

On a CPU they race the runtimes that need an export, each on a graph of exactly the row's shape.
"""

import copy
import functools

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.nn import functional as F

import vitfast
from benchmarks import samples
from benchmarks.peers import exported, onnx_runtime_forms, openvino_form
from benchmarks.race import Entry
from benchmarks.rows import (
    BF16,
    F32,
    cpu,
    encoder_flops,
    gpu,
    inference,
    skip_emulated_bf16,
    twin_of,
    whole_flops,
)
from tests.support.families import build

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PRECISIONS = {None: "float32", "bfloat16": "bf16", "int8": "int8"}
MINILM_REACH = {None: 1.15, "bfloat16": 1.3, "int8": 1.4}
TARGETED, AROUND = [(1, 16), (1, 128), (32, 64)], [(1, 7), (1, 45), (3, 77), (1, 384)]


@pytest.fixture
def real(tiny):
    if tiny:
        pytest.skip("it needs a download, or another runtime")


@functools.lru_cache(maxsize=1)
def minilm():
    """Without the pooler, which the published ONNX files lack too."""
    model = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
    return model, transformers.AutoTokenizer.from_pretrained(MINILM)


def agreeing(ours, peers, precision):
    """A narrower precision rounds differently in each runtime, so results are compared by their direction."""

    def check():
        for peer in peers.values():
            assert F.cosine_similarity(ours().flatten(), peer().flatten(), dim=0) > 0.9

    return check if precision else None


@pytest.mark.cpu_row
@pytest.mark.parametrize(
    ("precision", "batch", "length", "reach"),
    [
        (each, *shape, reach if shape in TARGETED else None)
        for each, reach in MINILM_REACH.items()
        for shape in TARGETED + AROUND
    ],
)
def test_minilm(race, real, precision, batch, length, reach):
    dtype = getattr(torch, precision or "float32")
    skip_emulated_bf16(dtype, "cpu", False)
    original, tokenizer = minilm()
    texts = [" ".join(samples.texts(20 + row)[row:]) for row in range(batch)]
    inputs = dict(tokenizer(texts, truncation=True, max_length=length, return_tensors="pt"))
    path = hf_hub_download(MINILM_ONNX, f"onnx/model{'_quantized' * (precision == 'int8')}.onnx")
    peers = (
        {}
        if precision == "bfloat16"
        else onnx_runtime_forms(path, inputs, None if precision else original.config)
    )
    peers |= {} if precision == "int8" else openvino_form(path, inputs, precision == "bfloat16")
    ours = inference(vitfast.freeze(twin_of(original), precision=precision), inputs)
    name = f"all-MiniLM-L6-v2, {batch} x {length}, {PRECISIONS[precision]}"
    race(
        *(name, ours, peers),
        check=agreeing(ours, peers, precision),
        reach=reach,
        headline=name.replace(",", ", frozen,", 1) if (batch, length) == (1, 128) else None,
        flops=(whole_flops(original.config, batch, length), dtype),
        traffic=dtype.itemsize * sum(weight.numel() for weight in original.encoder.parameters()),
    )


def random_model(name, batch):
    """Of the published size. Random weights change no time."""
    text = {"input_ids": torch.randint(3, 30000, (batch, 77 if name == "CLIP B/32" else 128))}
    pictures = {"pixel_values": torch.randn(batch, 3, 224, 224)}
    kind, inputs = {
        "ViT-B/16": (transformers.ViTForImageClassification, pictures),
        "BERT-base": (transformers.BertModel, text),
        "DistilBERT": (transformers.DistilBertModel, text),
        "CLIP B/32": (transformers.CLIPModel, text | pictures),
    }[name]
    return kind(kind.config_class()).eval(), inputs


@pytest.mark.cpu_row
@pytest.mark.parametrize(
    ("name", "batch", "reach"),
    [("ViT-B/16", 1, 1.15), ("ViT-B/16", 4, 1.15), ("DistilBERT", 1, None), ("CLIP B/32", 1, None)],
)
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_against_an_export(race, real, tmp_path, name, batch, precision, reach):
    skip_emulated_bf16(BF16 if precision else F32, "cpu", False)
    original, inputs = random_model(name, batch)
    path = exported(original, inputs, tmp_path / "model.onnx")
    peers = ({} if precision else onnx_runtime_forms(path, inputs)) | openvino_form(
        path, inputs, bool(precision)
    )
    ours = inference(vitfast.freeze(original, precision=precision), inputs)
    flops = (encoder_flops(original.config, [197] * batch), BF16 if precision else F32) if reach else None
    race(
        *(f"{name}, batch {batch}, {PRECISIONS[precision]}", ours, peers),
        check=agreeing(ours, peers, precision),
        flops=flops,
        reach=1.25 if reach and precision else reach,
        headline="ViT-B/16, frozen, batch 1, float32" if reach and batch == 1 and not precision else None,
    )


@pytest.mark.cpu_row
@pytest.mark.parametrize("name", ["ViT-B/16", "BERT-base", "all-MiniLM-L6-v2"])
def test_precisions(race, real, name):
    original, inputs = (
        (minilm()[0], {"input_ids": torch.randint(30000, (1, 128))})
        if name in MINILM
        else random_model(name, 1)
    )
    works = {
        text: inference(vitfast.freeze(twin_of(original), precision=each), inputs)
        for each, text in PRECISIONS.items()
    }
    peers = {"vitfast, float32": works.pop("float32")}
    entries = [Entry(f"{name}, batch 1, {text} beside float32", work) for text, work in works.items()]
    race.together(entries, peers, check=agreeing(peers["vitfast, float32"], works, "narrow"))


@pytest.mark.parametrize("reach", [cpu(2)])
def test_sentence_transformer(race, real, reach):
    original = pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM, device="cpu")
    ours, texts = vitfast.fuse(vitfast.freeze(copy.deepcopy(original)), skip_padding=True), samples.texts(64)
    ours, original = (
        functools.partial(model.encode, texts, convert_to_tensor=True) for model in (ours, original)
    )
    name = "`SentenceTransformer.encode`, all-MiniLM-L6-v2, 64 texts of mixed lengths"
    race(name, ours, {"sentence-transformers": original}, reach=reach)


@pytest.mark.parametrize(("name", "reach"), [gpu("ViT-B/16", 3), gpu("BERT-base", 3)])
def test_cuda_graphs(race, device, tiny, name, reach):
    original, inputs = (
        (build("bert"), {"input_ids": torch.randint(50, (1, 9))}) if tiny else random_model(name, 1)
    )
    original, inputs = original.to(device, BF16), {key: value.to(device) for key, value in inputs.items()}
    ours = inference(vitfast.freeze(twin_of(original), cuda_graphs=True), inputs)
    race(
        f"{name}, CUDA graphs, batch 1, bf16",
        ours,
        {"transformers": inference(original, inputs)},
        reach=reach,
    )
