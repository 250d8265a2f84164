"""Windows, a bias that all sequences share, and grouped key heads: arguments of every attention kernel."""

import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.test_attention import qkv, random_mask
from tests.support.targets import DTYPES, TRITON_TARGET, Target
from vitfast import ops
from vitfast.ops._accuracy import check_against_reference


@pytest.mark.parametrize("mask_rows", [None, 1, 200])
@pytest.mark.parametrize("causal", [False, True])
def test_window(target, mask_rows, causal):
    mask = mask_rows and random_mask(target, (1, 1, mask_rows, 200))
    inputs = qkv(target, 1, 1, 200, 200, 16)
    check_against_reference(ops.attention, **inputs, attn_mask=mask, is_causal=causal, window=21)


@pytest.mark.parametrize("dtype", DTYPES)
def test_learned_bias_beside_a_key_mask(target, dtype):
    inputs = qkv(target, 2, 1, 67, 70, 16, dtype) | {"bias": target.randn(1, 1, 67, 70, dtype=dtype)}
    check_against_reference(
        ops.attention, **inputs, attn_mask=random_mask(target, (2, 1, 1, 70)), dropout_p=0.2
    )


@given(data=st.data())
def test_random_problems(target, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    lengths = data.draw(st.lists(st.tuples(st.integers(0, 80), st.integers(0, 140)), min_size=1, max_size=2))
    heads, key_heads = draw((2, 1), (1, 1), (4, 2))
    queries, keys = zip(*lengths, strict=True)
    if packed := draw(True, False):
        shapes = [(sum(queries), heads, 16), *[(sum(keys), key_heads, 16)] * 2]
    else:
        shapes = [(len(lengths), heads, max(queries), 16), *[(len(lengths), key_heads, max(keys), 16)] * 2]
    inputs = {name: target.randn(*shape) for name, shape in zip("qkv", shapes, strict=True)}
    if packed:
        inputs["q_offsets"], inputs["k_offsets"] = (
            target.tensor([0, *accumulate(x)]) for x in (queries, keys)
        )
    full = len(lengths), heads, max(queries), max(keys)
    if draw(True, False):
        inputs["bias"] = target.randn(1, *full[1:])
    if mask_dtype := draw(torch.bool, None, torch.float32):
        inputs["attn_mask"] = random_mask(target, [draw(size, 1) for size in full], mask_dtype)
    options = {
        "window": draw(3, None, 0, 70, 2**30),
        "is_causal": draw(False, True),
        "dropout_p": draw(0.0, 0.2),
    }
    check_against_reference(ops.attention_packed if packed else ops.attention, **inputs, **options)


@pytest.mark.parametrize("mask_rows", [1, 5])
def test_nan_that_no_query_sees_reaches_nothing(target, mask_rows):
    inputs = qkv(target, 1, 1, 5, 12, 8) | {"bias": target.randn(1, 1, 5, 12)}
    mask = torch.ones(mask_rows, 12, dtype=torch.bool, device=target.device)
    mask[-3:, 1 if mask_rows == 1 else 4] = mask[:, 1] = (
        False  # key 4 is left to queries that cannot reach it
    )
    with torch.no_grad():
        for name in "kv":
            inputs[name][:, :, [1, *range(7, 12), *[4] * (mask_rows > 1)]] = math.nan
    out = ops.attention(**inputs, attn_mask=mask, window=2)
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), list(inputs.values()))))


@pytest.mark.parametrize("masked", [False, True])
def test_tiles_outside_a_window_are_skipped(target, masked):
    """A value that is multiplied shows if it is NaN, even under a weight of zero."""
    q, k, v = qkv(target, 1, 1, 256, 256, 8).values()
    with torch.no_grad():
        v[:, :, [0, -1]] = math.nan
    mask = torch.arange(256, device=target.device) != 9 if masked else None
    assert ops.attention(q, k, v, mask, window=8)[:, :, 64:192].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True, "window": 50, "dropout_p": 0.1}], ids=["plain", "banded"]
)
def test_a_head_that_threads_share_gets_the_same_gradients(fences, dtype, options):
    target = Target("native", "cpu")
    inputs, mask = qkv(target, 1, 1, 300, 300, 24, dtype), random_mask(target, (300,))
    inputs |= {"bias": target.randn(1, 1, 300, 300)} if options else {}
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        out = ops.attention(**inputs, attn_mask=mask, **options)
        results.append(torch.autograd.grad(out, list(inputs.values()), out.detach()))
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("target", [TRITON_TARGET], indirect=True)
@pytest.mark.real_gpu("a kernel's rounding")
def test_tf32_operands_are_rounded_to_nearest(target, default_precision):
    torch.set_float32_matmul_precision("high")
    q, step = target.randn(1, 1, 1, 4, grad=False), 2**-10
    nan = target.tensor(2**31 - 1, torch.int32).view(torch.float32)  # a GPU's own, which has every bit set
    v = torch.cat([target.tensor([1 + 0.75 * step, -1 - 0.75 * step, 1 + 0.25 * step]), nan[None]])
    found, expected = ops.attention(q, q, v.view(q.shape)), target.tensor([1 + step, -1 - step, 1, math.nan])
    torch.testing.assert_close(found.flatten(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": -1}, "window must be between"),
        ({"window": 2.0}, "window must be an integer"),
        ({"bias": torch.zeros(1, 1, 5, 5)}, "bias must have shape"),
        ({"bias": torch.zeros(1, 4, 5, 4)}, "bias covers 4 positions, but k_offsets has a sequence of 5"),
        (dict.fromkeys("kv", torch.zeros(9, 3, 8)), "k has 3 heads, which must divide the 4 of q"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict.fromkeys("qkv", torch.zeros(9, 4, 8)) | {"q_offsets": torch.tensor([0, 4, 9])}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.attention_packed(**arguments | change)
