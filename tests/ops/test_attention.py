import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa

import vitfast
from tests.support.targets import DTYPES
from vitfast import ops
from vitfast.ops._accuracy import check_against_reference


def qkv(target, batch, heads, queries, keys, width, dtype=torch.float32):
    lengths = {"q": queries, "k": keys, "v": keys}
    return {name: target.randn(batch, heads, n, width, dtype=dtype) for name, n in lengths.items()}


def random_mask(target, shape, dtype=torch.bool):
    visible = torch.rand(shape) < 0.6
    mask = visible if dtype == torch.bool else torch.randn(shape).masked_fill(~visible, -math.inf).to(dtype)
    return mask.to(target.device)


def with_gradients(inputs, **options):
    out = ops.attention(**inputs, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, list(inputs.values()), upstream)


@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.float64])
@pytest.mark.parametrize("scale", [None, 0.3])
def test_reference_is_sdpa(mask_dtype, scale):
    q, k, v = torch.randn(2, 3, 7, 8).double(), *torch.randn(2, 2, 3, 9, 8).double()
    mask = None if mask_dtype is None else (torch.randn(2, 1, 7, 9) + 0.5).clamp(min=0).to(mask_dtype)
    options = {"attn_mask": mask, "is_causal": mask is None, "scale": scale}
    with vitfast.backend("reference"):
        torch.testing.assert_close(ops.attention(q, k, v, **options), sdpa(q, k, v, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(1, 1, 8), (1, 197, 64), (50, 50, 32), (65, 129, 80), (130, 17, 13), (197, 197, 64), (33, 70, 128)],
)
def test_shapes(target, dtype, queries, keys, width):
    check_against_reference(ops.attention, **qkv(target, 1, 2, queries, keys, width, dtype))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize(
    "shape",
    [(2, 1, 1, 70), (2, 2, 1, 70), (70,), (50, 70), (2, 1, 50, 70), (2, 50, 70), (2, 2, 50, 1), ()],
    ids=str,
)
def test_masks(target, shape, mask_dtype):
    mask = random_mask(target, shape, mask_dtype)
    check_against_reference(ops.attention, **qkv(target, 2, 2, 50, 70, 16), attn_mask=mask)


@pytest.mark.parametrize("dtype", DTYPES)
def test_key_mask_with_dropout(target, dtype):
    visible = torch.ones(2, 1, 1, 178, dtype=torch.bool)
    visible[0, ..., 20:128] = visible[1, ..., :70] = visible[1, ..., 160:] = False
    inputs = qkv(target, 2, 1, 178, 178, 64, dtype)
    check_against_reference(ops.attention, **inputs, attn_mask=visible.to(target.device), dropout_p=0.1)


@pytest.mark.parametrize(("queries", "keys"), [(100, 100), (20, 90), (90, 20)])
@pytest.mark.parametrize("masked", [False, True])
def test_causal(target, queries, keys, masked):
    mask = random_mask(target, (1, 1, 1, keys)) if masked else None
    check_against_reference(
        ops.attention, **qkv(target, 1, 2, queries, keys, 16), attn_mask=mask, is_causal=True
    )


def test_whole_tiles_of_a_full_mask_hidden(target):
    block = torch.arange(200, device=target.device) // 70
    check_against_reference(
        ops.attention, **qkv(target, 1, 1, 200, 200, 16), attn_mask=block[:, None] == block
    )


@given(data=st.data())
def test_random_problems(target, data):
    batch, heads = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    queries, keys, width = (data.draw(st.integers(*bounds)) for bounds in ((1, 100), (1, 140), (8, 128)))
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    mask_shape = [data.draw(st.sampled_from([1, size])) for size in (batch, heads, queries, keys)]
    mask_dtype = data.draw(st.sampled_from([None, torch.bool, dtype]))
    check_against_reference(
        ops.attention,
        **qkv(target, batch, heads, queries, keys, width, dtype),
        attn_mask=mask_dtype and random_mask(target, mask_shape, mask_dtype),
        dropout_p=data.draw(st.sampled_from([0.0, 0.25])),
        is_causal=data.draw(st.booleans()),
        scale=data.draw(st.sampled_from([None, 0.05, -0.1, 0.0])),
    )


@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (2, 0, 3, 3), (2, 2, 0, 3), (2, 2, 3, 0)], ids=str)
def test_empty(target, shape):
    check_against_reference(ops.attention, **qkv(target, *shape, 8))


def test_dropout_of_everything(target):
    assert not any(result.any() for result in with_gradients(qkv(target, 1, 1, 5, 5, 8), dropout_p=1.0))


@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_row_that_sees_no_key_is_zero(target, hidden):
    mask = target.tensor(True if hidden is False else 0.0).repeat(8, 8)
    mask[4:] = hidden
    out, *grads = with_gradients(qkv(target, 1, 2, 8, 8, 16), attn_mask=mask)
    assert not out[:, :, 4:].any()
    assert out[:, :, :4].all()
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("penalty", [-10000.0, torch.finfo(torch.float32).min])
def test_row_under_a_finite_penalty_stays_a_softmax(target, penalty):
    inputs = qkv(target, 1, 1, 8, 8, 16)
    results = with_gradients(inputs, attn_mask=target.tensor(penalty).repeat(8, 8))
    with vitfast.backend("reference"):
        expected = with_gradients(inputs, attn_mask=target.tensor(penalty).repeat(8, 8))
    assert results[0].all()
    torch.testing.assert_close(results, expected, atol=2e-3, rtol=0)  # float32 steps by 1e-3 at 10000


@pytest.mark.parametrize("length", [50, 64, 192, 197, 577])
def test_tile_padding_stays_out_of_very_negative_scores(target, length):
    inputs = qkv(target, 1, 1, length, length, 16)
    with torch.no_grad():
        inputs["q"][..., 0], inputs["k"][..., 0] = 22, -22  # scores near -120
    mask = torch.ones(length, length, dtype=torch.bool, device=target.device)
    check_against_reference(ops.attention, **inputs, attn_mask=mask)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("mask", [[True, False], [0.0, -math.inf]], ids=["bool", "additive"])
def test_nan_in_a_hidden_key_reaches_nothing(target, mask, rows):
    inputs = qkv(target, 1, 1, 3, 2, 8)
    with torch.no_grad():
        inputs["k"][:, :, 1] = inputs["v"][:, :, 1] = math.nan
    out, *grads = with_gradients(inputs, attn_mask=target.tensor(mask).repeat(rows, 1))
    torch.testing.assert_close(out, inputs["v"][:, :, :1].expand_as(out))
    assert all(grad.isfinite().all() for grad in grads)


def test_nan_in_a_visible_key_is_not_swallowed(target):
    inputs = qkv(target, 1, 1, 3, 4, 8)
    with torch.no_grad():
        inputs["k"][0, 0, 1, 0] = math.nan
    assert ops.attention(**inputs).isnan().all()


def test_more_heads_than_a_grid_dimension_holds(target):
    if target.interpreted:
        pytest.skip("the interpreter has no grid limit, and takes minutes over this many programs")
    q, k, v = qkv(target, 5462, 12, 2, 2, 8).values()
    halves = [ops.attention(*half) for half in zip(q.chunk(2), k.chunk(2), v.chunk(2), strict=True)]
    whole, halves = ops.attention(q, k, v), torch.cat(halves)
    assert torch.equal(whole, halves)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (q, k, v)) for out in (whole, halves)))


@pytest.mark.parametrize("far_dim", [0, 1, 2])
@pytest.mark.real_gpu("a kernel's indexing")
def test_offsets_past_32_bits(main_target, far_dim):
    buffer = torch.empty(2**31 + 4096, dtype=torch.float16, device=main_target.device)  # barely touched
    strides = [256, 64, 16, 1]
    strides[far_dim] = 2**30 + 16
    far = buffer.as_strided((3, 3, 3, 16), strides).copy_(torch.randn(3, 3, 3, 16)).requires_grad_()
    compact = far.detach().contiguous().requires_grad_()
    results = [with_gradients({"q": x, "k": x, "v": x}) for x in (far, compact)]
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
        lambda x: torch.stack([x, x], dim=-1)[..., 1],
        lambda x: torch.cat([x, x], dim=-1)[..., 1 : 1 + x.shape[-1]],
        lambda x: x[:1, :1].expand_as(x),
    ],
    ids=["heads-inside", "transposed", "stepped", "offset", "expanded"],
)
def test_any_strides(target, view):
    def strided(q, k, v, attn_mask):
        return ops.attention(view(q), view(k), view(v), view(attn_mask))

    check_against_reference(
        strided, **qkv(target, 2, 2, 20, 21, 16), attn_mask=random_mask(target, (2, 2, 20, 21))
    )


def test_gradient_with_zero_strides(target):
    check_against_reference(lambda **x: ops.attention(**x).sum(dim=(2, 3)), **qkv(target, 2, 2, 5, 9, 8))


def test_output_keeps_the_layout_of_q(target):
    q = target.randn(2, 5, 3, 8).transpose(1, 2)
    assert ops.attention(q, q, q).transpose(1, 2).is_contiguous()
    assert ops.attention(q.contiguous(), q, q).is_contiguous()


def test_backward_keeps_memory_linear_in_length(target, fences):
    def elements(length):
        saved, fences.buffers[:] = [], []
        mask = torch.ones(1, 1, 1, length, dtype=torch.bool, device=target.device)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            with_gradients(qkv(target, 1, 1, length, length, 8), attn_mask=mask, dropout_p=0.1)
        return sum(x.untyped_storage().nbytes() for x in saved + fences.buffers)

    assert elements(256) <= 4 * elements(64)


def test_repeats_exactly(target):
    inputs, mask = qkv(target, 2, 2, 70, 70, 16), random_mask(target, (2, 1, 1, 70))
    first = with_gradients(inputs, attn_mask=mask)
    for _ in range(1 if target.interpreted else 50):
        torch.testing.assert_close(with_gradients(inputs, attn_mask=mask), first, atol=0, rtol=0)


def test_huge_scores_pick_one_key(target):
    q, k = (1e5 * target.randn(1, 1, 64, 64, grad=False) for _ in range(2))
    v = target.randn(1, 1, 64, 64)
    out, picked = ops.attention(q, k, v), v[:, :, (q.double() @ k.double().mT).argmax(-1).flatten()]
    torch.testing.assert_close(*((x, torch.autograd.grad(x.sum(), v)) for x in (out, picked)))
