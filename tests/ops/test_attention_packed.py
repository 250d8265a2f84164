import math
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa

import vitfast
from tests.support.targets import DTYPES, Target
from vitfast import ops
from vitfast.ops._accuracy import check_against_reference


def packed(target, queries, keys, width=16, dtype=torch.float32):
    return {
        "q": target.randn(sum(queries), 2, width, dtype=dtype),
        "k": target.randn(sum(keys), 2, width, dtype=dtype),
        "v": target.randn(sum(keys), 2, width, dtype=dtype),
        "q_offsets": target.tensor([0, *accumulate(queries)], torch.int32),
        "k_offsets": target.tensor([0, *accumulate(keys)], torch.int64),
    }


def test_reference_is_sdpa_on_each_sequence():
    inputs = packed(Target("reference", "cpu"), [3, 1, 4], [5, 2, 4])
    q, k, v, q_offsets, k_offsets = inputs.values()
    mask = torch.randn(3, 2, 4, 5)
    with vitfast.backend("reference"):
        out = ops.attention_packed(**inputs, attn_mask=mask)
    for i, ((a, b), (c, d)) in enumerate(zip(pairwise(q_offsets), pairwise(k_offsets), strict=True)):
        expected = sdpa(*(x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d])), mask[i, :, : b - a, : d - c])
        torch.testing.assert_close(out[a:b], expected.transpose(0, 1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_ragged_sequences_with_dropout(target, dtype):
    lengths = [1, 70, 0, 33, 130]
    inputs = packed(target, lengths, lengths, 64, dtype) | {"k_offsets": None}
    check_against_reference(ops.attention_packed, **inputs, dropout_p=0.1)


@pytest.mark.parametrize(
    ("queries", "keys"), [([1, 1, 1], [90, 3, 17]), ([0, 4, 2], [5, 0, 7]), ([], []), ([0], [0]), ([80], [9])]
)
def test_query_and_key_counts_differ(target, queries, keys):
    check_against_reference(ops.attention_packed, **packed(target, queries, keys))


@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 90)), min_size=1, max_size=4),
    full=st.tuples(*[st.booleans()] * 4),
    mask_kind=st.sampled_from([None, "bool", "additive"]),
    causal=st.booleans(),
    dropout_p=st.sampled_from([0.0, 0.2]),
)
def test_random_problems(target, lengths, full, mask_kind, causal, dropout_p):
    queries, keys = zip(*lengths, strict=True)
    sizes = len(lengths), 2, max(queries), max(keys)
    values = torch.randn([size if whole else 1 for size, whole in zip(sizes, full, strict=True)])
    masks = {"bool": values > -0.5, "additive": values.masked_fill(values < -0.5, -math.inf)}
    mask = mask_kind and masks[mask_kind].to(target.device)
    inputs = packed(target, queries, keys)
    check_against_reference(
        ops.attention_packed, **inputs, attn_mask=mask, is_causal=causal, dropout_p=dropout_p
    )


def test_nan_stays_in_its_own_sequence(target):
    inputs = packed(target, [5, 6, 7], [5, 6, 7])
    tensors = [inputs[name] for name in "qkv"]
    with torch.no_grad():
        for tensor in tensors:
            tensor[5:11] = math.nan
    out = ops.attention_packed(**inputs)
    for result in (out, *torch.autograd.grad(out, tensors, out.detach())):
        assert result[:5].isfinite().all()
        assert result[11:].isfinite().all()


@pytest.mark.parametrize("name", ["q_offsets", "k_offsets"])
@pytest.mark.parametrize(
    "offsets", [[1, 4, 9], [0, 4, 8], [0, 4, 10], [0, 12, 9], [0, -3, 9], [0, 2**32 + 4, 9]]
)
@pytest.mark.real_gpu("a kernel's bounds")
def test_bad_offsets_are_refused_or_stay_in_bounds(target, name, offsets):
    inputs = packed(target, [4, 5], [4, 5]) | {name: target.tensor(offsets)}
    if target.backend == "triton":  # reading offsets would wait for the GPU; the fences check what it does
        ops.attention_packed(**inputs).sum().backward()
    else:
        with pytest.raises(ValueError, match=name):
            ops.attention_packed(**inputs)


def test_mask_shorter_than_a_sequence_is_refused():
    inputs = packed(Target("native", "cpu"), [4, 5], [4, 5])
    with pytest.raises(ValueError, match="attn_mask covers 4 positions"):
        ops.attention_packed(**inputs, attn_mask=torch.zeros(2, 1, 5, 4))
