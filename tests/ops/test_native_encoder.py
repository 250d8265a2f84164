"""The native encoder, against the same layers run op by op, a sequence at a time."""

import copy
import itertools
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import vitfast
from tests.support.targets import CPU_TARGETS
from vitfast import ops
from vitfast.ops._linear import table


@pytest.fixture(params=CPU_TARGETS)
def cpu(request, fences):
    with request.param.active():
        yield request.param


def make_layer(
    width=64, hidden=200, heads=2, head_width=32, precision=None, gated=False, bare=False, **fields
):
    def dense(features, depth):
        weight = torch.randn(features, depth) / math.sqrt(depth)
        weight = (
            weight.to(precision)
            if isinstance(precision, torch.dtype)
            else ops.PackedWeight(weight, precision)
        )
        return ops.Dense(weight, None if bare else torch.randn(features) / 4)

    def norm():
        return ops.Norm(*((None, None) if bare else (1 + torch.rand(width), torch.randn(width) / 4)), 1e-5)

    attended = heads * head_width
    return ops.NativeLayer(
        *(False, head_width, head_width**-0.5, False, "gelu", norm()),
        *(dense(attended, width), dense(attended, width), dense(attended, width), dense(width, attended)),
        *(norm(), dense(hidden, width), dense(hidden, width) if gated else None, dense(width, hidden)),
    )._replace(**fields)


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def normalized(x, norm):
    return (
        x
        if norm is None
        else F.layer_norm(x, x.shape[-1:], *(v if v is None else v.to(x) for v in norm[:2]), norm.eps)
    )


def factor(values):
    return 1 if values is None else values


def layer_by_ops(layer, x, mask, angles, rows):
    source = normalized(x, layer.attention_norm) if layer.pre_norm else x
    q, k, v = (
        ops.linear(source, *dense).unflatten(1, (-1, layer.head_width)).transpose(0, 1)
        for dense in (layer.query, layer.key, layer.value)
    )
    if angles:
        q, k = (
            t * angles[0] + torch.cat([-t.chunk(2, -1)[1], t.chunk(2, -1)[0]], -1) * angles[1] for t in (q, k)
        )
    q, x = q[:, rows], x[rows]
    mask = None if mask is None else mask[None, :, : q.shape[1], : k.shape[1]]
    attended = ops.attention(q[None], k[None], v[None], mask, is_causal=layer.causal, scale=layer.scale)
    x = (
        ops.linear(attended[0].transpose(0, 1).flatten(1), *layer.attention_output)
        * factor(layer.attention_factor)
        + x
    )
    source = normalized(x, layer.mlp_norm if layer.pre_norm else layer.attention_norm)
    hidden = ops.linear(source, *layer.expand, activation=layer.activation)
    hidden = hidden if layer.gate is None else hidden * ops.linear(source, *layer.gate)
    x = ops.linear(hidden, *layer.contract) * factor(layer.mlp_factor) + (x if layer.pre_norm else source)
    return x if layer.pre_norm else normalized(x, layer.mlp_norm)


def by_ops(layers, final_norm, tokens, offsets, masks=None, chosen=None, rotary=None):
    results = []
    for i, (first, end) in enumerate(itertools.pairwise(offsets.tolist())):
        x = tokens[first:end]
        for index, layer in enumerate(layers):
            picks = chosen and index == len(layers) - 1
            rows = chosen[0][chosen[1][i] : chosen[1][i + 1]] - first if picks else slice(None)
            mask = masks[index][i % len(masks[index])] if masks and masks[index] is not None else None
            angles = rotary and rotary[index] and [values[first:end] for values in rotary[index]]
            x = layer_by_ops(layer, x, mask, angles, rows)
        results.append(normalized(x, final_norm))
    return torch.cat(results)


def check(layers, final_norm, tokens, *arguments):
    found = ops.NativeEncoder(layers, final_norm)(tokens, *arguments)
    with vitfast.backend("reference"):
        exact = by_ops(layers, final_norm, tokens.double(), *arguments).float()
    if layers[0].query.weight.precision is None:
        torch.testing.assert_close(found, exact, atol=5e-5, rtol=1e-5)
    else:  # here and there a value rounds the other way, and the difference spreads
        assert found.shape == exact.shape
        assert (found - exact).norm() <= 0.015 * exact.norm()


@pytest.mark.parametrize("precision", ops.PRECISIONS)
@pytest.mark.parametrize("pre_norm", [False, True])
def test_each_precision(cpu, precision, pre_norm):
    layers = [make_layer(precision=precision, pre_norm=pre_norm) for _ in range(2)]
    check(layers, layers[0].mlp_norm if pre_norm else None, torch.randn(66, 64), offsets_of([5, 0, 60, 1]))


@pytest.mark.parametrize("precision", ops.PRECISIONS)
def test_layer_scales(cpu, precision):
    scales = {"attention_factor": torch.randn(140)[::2], "mlp_factor": torch.randn(70).bfloat16()}
    layers = [make_layer(70, precision=precision, pre_norm=True, gated=gated, **scales) for gated in (0, 1)]
    check(layers, layers[0].mlp_norm, torch.randn(26, 70), offsets_of([5, 20, 1]))


@pytest.mark.parametrize("precisions", [(None, torch.float32), ("bfloat16", torch.bfloat16)])
def test_plain_weights_give_what_packed_ones_do(cpu, monkeypatch, precisions):
    monkeypatch.setattr(table, "_is_plain", lambda: False)

    def encoded(precision):
        torch.manual_seed(0)
        layers = [make_layer(70, precision=precision, gated=gated) for gated in (False, True)]
        return ops.NativeEncoder(layers, None)(torch.randn(126, 70), offsets_of([5, 120, 1]))

    torch.testing.assert_close(*map(encoded, precisions), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("precision", ops.PRECISIONS)
def test_many_sequences_give_the_bits_that_one_thread_does(monkeypatch, precision):
    lengths = torch.randint(40, (90,)).tolist()
    offsets, tokens = offsets_of(lengths), torch.randn(sum(lengths), 64)
    chosen = offsets[:-1][torch.tensor(lengths) > 0].long(), offsets_of([min(n, 1) for n in lengths])
    encoder, mask = ops.NativeEncoder([make_layer(precision=precision)] * 2, None), torch.randn(90, 1, 1, 40)

    def results(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return encoder(tokens, offsets, [mask] * 2), encoder(tokens, offsets, None, chosen)

    torch.testing.assert_close(results(3), results(1), atol=0, rtol=0)


@given(data=st.data())
def test_any_encoder_on_any_batch(cpu, monkeypatch, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    threads, width, heads, head_width = (
        one_of(1, 2, 3, 4),
        one_of(20, 48, 70),
        one_of(1, 3),
        one_of(8, 22, 32),
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    lengths, precision = (
        data.draw(st.lists(st.integers(1, 60), min_size=1, max_size=4)),
        one_of(*ops.PRECISIONS),
    )
    total, longest, offsets = sum(lengths), max(lengths), offsets_of(lengths)
    layers, masks, rotary = [], [], []
    for _ in range(one_of(1, 2)):
        settings = {name: one_of(False, True) for name in ("pre_norm", "causal", "gated", "bare")}
        settings |= {"activation": one_of("gelu", "silu", None)} | one_of({}, {"attention_norm": None})
        layers.append(make_layer(width, one_of(33, 300), heads, head_width, precision, **settings))
        bias = torch.randn(one_of(1, len(lengths)), one_of(1, heads), one_of(1, longest), longest)
        masks.append(one_of(None, bias, bias > -0.5))
        angles = torch.randn(total, head_width)
        rotary.append(one_of(None, (angles.cos(), angles.sin())))
    picks = [
        first + torch.randperm(length)[: one_of(0, 1, 9)]
        for first, length in zip(offsets, lengths, strict=False)
    ]
    chosen = one_of(None, (torch.cat(picks), offsets_of(map(len, picks))))
    check(layers, one_of(None, layers[0].mlp_norm), torch.randn(total, width), offsets, masks, chosen, rotary)


@pytest.mark.parametrize("precision", ops.PRECISIONS)
def test_a_sequences_bits_depend_neither_on_its_batch_nor_on_threads(cpu, precision, monkeypatch):
    encoder = ops.NativeEncoder([make_layer(precision=precision)], None)
    lengths = [30, 7, 7, 130, *[41] * 10]
    tokens = torch.randn(sum(lengths), 64)
    tokens[30], tokens[37:44] = math.nan, 0
    alone = torch.cat([encoder(part, offsets_of([len(part)])) for part in tokens.split(lengths)])
    assert alone[:30].isfinite().all()
    assert alone[30:37].isnan().all()
    assert alone[37:].isfinite().all()
    for threads in (1, 3, 16):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        torch.testing.assert_close(
            encoder(tokens, offsets_of(lengths)), alone, atol=0, rtol=0, equal_nan=True
        )


def test_decoding_with_a_cache_gives_what_a_causal_pass_does(cpu):
    layers = [make_layer() for _ in range(2)]
    tokens, cache = torch.randn(3, 9, 64), torch.full((2, 2, 3, 2, 10, 32), math.nan)
    expected = by_ops(
        [layer._replace(causal=True) for layer in layers], None, tokens.flatten(0, 1), offsets_of([9] * 3)
    )
    encoder, steps = ops.NativeEncoder(layers, None), []
    for first, end in itertools.pairwise([0, 5, 6, 8, 9]):
        masks = [torch.ones(9, 9, dtype=torch.bool).tril()[None, None, first:end, :end]] * 2
        out = encoder(
            tokens[:, first:end].flatten(0, 1), offsets_of([end - first] * 3), masks, cache=(*cache, first)
        )
        steps.append(out.view(3, -1, 64))
    torch.testing.assert_close(torch.cat(steps, 1).flatten(0, 1), expected, atol=5e-5, rtol=1e-5)
    assert cache[..., :9, :].isfinite().all()
    assert cache[..., 9, :].isnan().all()


def test_strided_bf16_tokens_and_no_tokens(cpu):
    encoder, tokens = ops.NativeEncoder([make_layer()], None), torch.randn(64, 7).bfloat16().T
    assert torch.equal(encoder(tokens, offsets_of([7])), encoder(tokens.float(), offsets_of([7])).bfloat16())
    assert encoder(tokens[:0], offsets_of([])).shape == encoder(tokens[:0], offsets_of([0])).shape == (0, 64)


def test_calls_from_several_threads():
    encoder = ops.NativeEncoder([make_layer()], None)
    problems = [(torch.randn(length, 64), offsets_of([length])) for length in range(1, 120, 3)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda problem: encoder(*problem), problems))
    torch.testing.assert_close(found, [encoder(*problem) for problem in problems], atol=0, rtol=0)


HARDSHIPS = """
import resource, psutil, pytest, torch
from tests.ops.test_native_encoder import check, make_layer, offsets_of, ops

torch.set_num_threads(6)
layers = [make_layer(hidden=4096)]
encoder, tokens = ops.NativeEncoder(layers, None), torch.randn(100, 64)
check(layers, None, tokens, offsets_of([100]))
before, many = encoder(tokens, offsets_of([100])), torch.zeros(1, 64).expand(200_000, -1)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, -1))
with pytest.raises(MemoryError):
    encoder(many, offsets_of([len(many)]))
assert torch.equal(encoder(tokens, offsets_of([100])), before)
"""


@pytest.mark.slow
def test_with_fewer_threads_than_it_asks_for_and_after_a_failed_allocation():
    subprocess.run(
        [sys.executable, "-c", HARDSHIPS], env=os.environ | {"OMP_THREAD_LIMIT": "2"}, check=True, timeout=120
    )


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("tokens", torch.ones(6, 63), "tokens"),
        ("tokens", torch.ones(6, 64).double(), "tokens"),
        ("tokens", torch.ones(6, 64, device="meta"), "CPU"),
        *(
            ("offsets", value, "offsets")
            for value in (ints(0, 7), ints(1, 6), ints(0, 8, 6), ints(), ints(0, 6).long())
        ),
        ("masks", [torch.ones(2, 1, 3, 2)], "mask"),
        ("masks", [torch.ones(3, 1, 1, 3)], "mask"),
        ("masks", [torch.ones(3, 3)], "mask"),
        ("masks", [None, None], "masks"),
        ("chosen", (ints(3, 4).long(), ints(0, 1, 2)), "own sequence"),
        ("chosen", (ints(0, 3), ints(0, 1, 2)), "int64"),
        ("chosen", (ints(0, 3).long(), ints(0, 2)), "offsets"),
        ("rotary", [(torch.ones(5, 32), torch.ones(5, 32))], "rotary"),
        ("cache", (*torch.ones(2, 1, 2, 2, 4, 32), 2), "no room"),
        ("cache", (*torch.ones(2, 1, 1, 2, 4, 32), 0), "cache must be"),
        ("cache", (torch.ones(1, 2, 2, 4, 32), None, 0), "cache must be"),
    ],
)
def test_a_wrong_batch_is_an_error(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.NativeEncoder([make_layer()], None)(
            **{"tokens": torch.ones(6, 64), "offsets": ints(0, 3, 6), name: value}
        )


def test_wrong_layers_are_an_error():
    layer = make_layer()
    for fields, message in [
        ({"head_width": 24}, "head_width"),
        ({"activation": "tanh"}, "activation"),
        ({"contract": layer.expand}, "contract must have shape"),
        ({"key": make_layer(precision="int8").key}, "key must be a weight for"),
        ({"value": layer.value._replace(bias=torch.ones(3))}, "value's bias"),
        ({"mlp_norm": ops.Norm(torch.ones(3), None, 1e-5)}, "norm's weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.NativeEncoder([layer._replace(**fields)], None)
    with pytest.raises(TypeError, match="copied"):
        copy.deepcopy(ops.NativeEncoder([layer], None))
