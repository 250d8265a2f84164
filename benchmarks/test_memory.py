"""Memory.

Each figure is resident memory in a process of its own, for a model of all-MiniLM-L6-v2's widths.
"""

import multiprocessing
import random
from functools import partial

import pytest
import torch
import transformers

import vitfast
from benchmarks import machine

pytestmark = pytest.mark.cpu_row
MOST_TEXTS, LONGEST = 8, 128
SHAPES = "Added to two layers' peak by 500 shapes, after the largest"


def in_a_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def encoder(layers=6):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": layers, "vocab_size": 1000}
    return transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False).eval()


@torch.inference_mode()
def serve(model, batch, length):
    model(torch.randint(1000, (batch, length)))


def share_of_matrices(precision):
    serve(vitfast.freeze(encoder(), precision=precision), 1, 8)  # so that code and thread pools are resident
    model = encoder()
    before = machine.resident_bytes()
    serve(vitfast.freeze(model, precision=precision), 1, 8)
    matrices = sum(weight.nbytes for weight in model.encoder.parameters() if weight.dim() == 2)
    return (machine.resident_bytes() - before) / matrices


def train(model, batch, length, dtype=None):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = model(torch.randint(1000, (batch, length)))[0].square().mean()
    loss.backward()
    model.zero_grad()


def added_by_shapes(prepare, step):
    model = prepare(encoder(layers=2))
    shapes = [(batch, length) for batch in range(1, MOST_TEXTS + 1) for length in range(2, LONGEST)]
    for _ in range(2):
        step(model, MOST_TEXTS, LONGEST)
    before = machine.high_water_mark()
    for shape in random.Random(0).sample(shapes, 500):
        step(model, *shape)
    return (machine.high_water_mark() - before) / 2**20


def fused_for_training(model):
    return vitfast.fuse(model.train())


@pytest.fixture(autouse=True)
def real(tiny):
    if tiny:
        pytest.skip("a tiny model's memory is lost in the noise")


@pytest.mark.parametrize(("precision", "copy"), [(None, 100), ("bfloat16", 50), ("int8", 25)])
def test_packed_weights(record, precision, copy):
    name = f"Added by `freeze` in {precision or 'float32'}, as a share of the float32 matrices"
    bookkeeping = 3  # scales, the program and page ends
    record(name, 100 * in_a_new_process(share_of_matrices, precision), "%", at_most=copy + bookkeeping)


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
def test_many_shapes(record, precision):
    added = in_a_new_process(added_by_shapes, partial(vitfast.freeze, precision=precision), serve)
    record(f"{SHAPES}, frozen, {precision or 'float32'}", added, "MB", at_most=50)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "bfloat16"])
def test_many_shapes_in_training(record, dtype):
    added = in_a_new_process(added_by_shapes, fused_for_training, partial(train, dtype=dtype))
    record(f"{SHAPES}, training, {'bf16 autocast' if dtype else 'float32'}", added, "MB", at_most=50)
