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
from benchmarks import machine, samples
from benchmarks.peers import exported, onnx_runtime_forms, openvino_form, quantized
from benchmarks.race import Entry
from benchmarks.rows import (
    BF16,
    cpu,
    encoder_flops,
    gpu,
    inference,
    readme,
    whole_flops,
)
from tests.support.families import build
from vitfast._bench.measure import assert_agree

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PRECISIONS = {None: "float32", "bfloat16": "bf16", "int8": "int8"}
INT8_REACH = 1.5 if machine.has_amx() else 1.2
MEAN_COSINE, LEAST_COSINE = 0.998, 0.99  # of a narrow precision's results and float32's


@pytest.fixture
def real(tiny):
    if tiny:
        pytest.skip("it needs a download, or another runtime")


@functools.lru_cache(maxsize=1)
def minilm():
    """Without the pooler, which the published ONNX files lack too."""
    model = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
    return model, transformers.AutoTokenizer.from_pretrained(MINILM)


def race_precisions(race, name, original, inputs, peers, flops, reach, floor=None, headline=()):
    """One race of every precision, each against its own peers. One that has none runs against float32's.

    Args:
        peers, reach: by precision.
        floor: the share of the multiply-add rate that float32 aims for.
        headline: the precisions that the README shows.
    """
    matrices = sum(
        module.weight.numel() for module in original.modules() if isinstance(module, torch.nn.Linear)
    )
    entries = []
    for precision in peers:
        label, dtype, own = (
            f"{name}, {PRECISIONS[precision]}",
            getattr(torch, precision or "float32"),
            peers[precision],
        )
        entries.append(
            Entry(
                label,
                inference(vitfast.freeze(copy.deepcopy(original), precision=precision), inputs),
                reach=(reach or {}).get(precision) if own else None,
                reach_of_floor=None if precision else floor,
                headline=label.replace(",", ", frozen,", 1) if own and precision in headline else None,
                flops=flops and (flops, dtype),
                traffic=flops and dtype.itemsize * matrices,
                peers=[*(own or peers[None])],
            )
        )

    def check():
        expected = inference(original, inputs)()
        for entry, (precision, forms) in zip(entries, peers.items(), strict=True):
            if precision is None:
                for work in (entry.work, *forms.values()):
                    assert_agree(work(), expected)
                continue
            ours, *theirs = (cosines(work(), expected) for work in (entry.work, *forms.values()))
            assert ours.mean() >= MEAN_COSINE and ours.min() >= LEAST_COSINE, entry.name  # noqa: PT018
            assert all(peer.mean() > 0.75 for peer in theirs)  # they are less exact, but it is the same model

    race.together(
        entries, {name: work for forms in peers.values() for name, work in forms.items()}, check=check
    )


def cosines(found, expected):
    """For each input, of its logits or of its tokens' mean."""
    return F.cosine_similarity(*(x.mean(1) if x.dim() == 3 else x for x in (found.float(), expected)))


def bf16_forms(path, inputs):
    return openvino_form(path, inputs, "bfloat16") if machine.has_bf16_instructions() else {}


def int8_forms(path, quantized_path, inputs):
    runtime = onnx_runtime_forms(quantized_path, inputs, name="ONNX Runtime, int8")
    return runtime | openvino_form(path, inputs, "int8")


@pytest.mark.parametrize(
    ("batch", "length", "reach", "floor"),
    [
        readme(cpu(1, 128, 1.2, None)),
        cpu(1, 16, 1.2, None),
        cpu(32, 64, 1.05, 0.88),
        *(cpu(*shape, None, None) for shape in [(1, 7), (1, 45), (3, 77), (1, 384)]),
    ],
)
def test_minilm(race, real, batch, length, reach, floor):
    original, tokenizer = minilm()
    texts = [" ".join(samples.texts(20 + row)[row:]) for row in range(batch)]
    inputs = dict(tokenizer(texts, truncation=True, max_length=length, return_tensors="pt"))
    path, narrow = (
        hf_hub_download(MINILM_ONNX, f"onnx/{name}.onnx") for name in ("model", "model_quantized")
    )
    peers = {
        None: onnx_runtime_forms(path, inputs, original.config) | openvino_form(path, inputs),
        "bfloat16": bf16_forms(path, inputs),
        "int8": int8_forms(path, narrow, inputs),
    }
    race_precisions(
        *(race, f"all-MiniLM-L6-v2, {batch} x {length}", original, inputs, peers),
        flops=whole_flops(original.config, batch, length),
        reach=reach and {None: reach, "bfloat16": 1.25, "int8": INT8_REACH},
        floor=floor,
        headline=PRECISIONS if (batch, length) == (1, 128) else (),
    )


def random_model(name, batch, length=128):
    """Of the published size. Random weights change no time."""
    text = {"input_ids": torch.randint(3, 30000, (batch, 77 if name == "CLIP B/32" else length))}
    pictures = {"pixel_values": torch.randn(batch, 3, 224, 224)}
    kind, inputs = {
        "ViT-B/16": (transformers.ViTForImageClassification, pictures),
        "BERT-base": (transformers.BertModel, text),
        "DistilBERT": (transformers.DistilBertModel, text),
        "CLIP B/32": (transformers.CLIPModel, text | pictures),
    }[name]
    return kind(kind.config_class()).eval(), inputs


@pytest.mark.parametrize(
    ("name", "batch", "reach"),
    [
        readme(cpu("ViT-B/16", 1, 1.05)),
        cpu("ViT-B/16", 4, 1.05),
        cpu("DistilBERT", 1, None),
        cpu("CLIP B/32", 1, None),
    ],
)
def test_against_an_export(race, real, tmp_path, name, batch, reach):
    original, inputs = random_model(name, batch)
    path = exported(original, inputs, tmp_path / "model.onnx")
    peers = {
        None: onnx_runtime_forms(path, inputs) | openvino_form(path, inputs),
        "bfloat16": bf16_forms(path, inputs),
    }
    race_precisions(
        *(
            race,
            f"{name}, batch {batch}",
            original,
            inputs,
            peers | ({"int8": {}} if reach and batch == 1 else {}),
        ),
        flops=reach and encoder_flops(original.config, [197] * batch),
        reach=reach and {None: reach, "bfloat16": 1.15},
        floor=reach and 0.88,
        headline=[None] if reach and batch == 1 else (),
    )


@pytest.mark.cpu_row
@pytest.mark.parametrize(("batch", "length"), [(1, 128), (1, 16), (8, 128)])
def test_bert_base(race, real, tmp_path, batch, length):
    original, inputs = random_model("BERT-base", batch, length)
    original.pooler = None  # the peers' graphs end before it
    path = exported(original, inputs, tmp_path / "model.onnx")
    peers = {
        None: onnx_runtime_forms(path, inputs) | openvino_form(path, inputs),
        "bfloat16": bf16_forms(path, inputs),
        "int8": int8_forms(path, quantized(path), inputs),
    }
    race_precisions(
        *(race, f"BERT-base, {batch} x {length}", original, inputs, peers),
        flops=whole_flops(original.config, batch, length),
        reach={"bfloat16": 1.15, "int8": INT8_REACH},
    )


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
    ours = inference(vitfast.freeze(copy.deepcopy(original), cuda_graphs=True), inputs)
    race(
        f"{name}, CUDA graphs, batch 1, bf16",
        ours,
        {"transformers": inference(original, inputs)},
        reach=reach,
    )
