"""A key that no query sees may hold anything, under every form of mask and on every back end."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vitfast
from vitfast import ops


def results(attend, q, k, v):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    torch.manual_seed(1)
    out = attend(*inputs)
    return out, *torch.autograd.grad(out, inputs, torch.ones_like(out))


def check_nothing_leaks(data, device):
    draw = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    torch.manual_seed(data.draw(st.integers(0, 999)))
    queries, keys, dtype = draw(1, 5, 70), draw(2, 20, 90), draw(torch.float32, torch.bfloat16)
    packed, options = draw(False, True), {"is_causal": draw(False, True), "dropout_p": draw(0.0, 0.2)}
    visible = torch.ones(2, 2, queries, keys, dtype=torch.bool)
    if kind := draw("bool", "additive", None):
        mask = torch.rand([draw(1, size) for size in visible.shape]) < draw(0.7, 0.1)
        mask &= torch.rand(mask.shape[3]) < 0.7
        visible &= mask
        additive = torch.randn(mask.shape).masked_fill(~mask, -math.inf)
        options["attn_mask"] = (mask if kind == "bool" else additive).to(device)
    if options["is_causal"]:
        visible = visible.tril()
    lengths = ((queries + 1) // 2, keys - 1) if packed else (queries, keys)  # of the second sequence
    visible[1, :, lengths[0] :] = False

    def attend(q, k, v):
        if not packed:
            return ops.attention(q, k, v, **options)
        sizes = zip((q, k, v), (*lengths, lengths[1]), strict=True)
        tokens = [torch.cat([x[0], x[1, :, :n]], dim=1).transpose(0, 1) for x, n in sizes]
        offsets = [
            torch.tensor([0, n, n + m], device=device) for n, m in zip((queries, keys), lengths, strict=True)
        ]
        return ops.attention_packed(*tokens, *offsets, **options)

    q, k, v = (torch.randn(2, 2, n, 16).to(device, dtype) for n in (queries, keys, keys))
    unseen = ~visible.any(2)[..., None].to(device)
    poisoned = [x.masked_fill(unseen, draw(math.nan, math.inf, -math.inf, 3e38)) for x in (k, v)]
    torch.testing.assert_close(results(attend, q, *poisoned), results(attend, q, k, v), atol=0, rtol=0)


@given(data=st.data())
def test_kernels(target, data):
    check_nothing_leaks(data, target.device)


@given(data=st.data())
def test_reference(data):
    with vitfast.backend("reference"):
        check_nothing_leaks(data, "cpu")


@pytest.mark.parametrize("poison", [3e38, math.nan])
@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": torch.tensor([[True, False, True], [False, False, True]])},
        {"attn_mask": torch.tensor([[True, True, True], [True, False, True]]), "is_causal": True},
        {"attn_mask": torch.tensor([[True, False, True]]), "is_causal": True},
    ],
    ids=["a full mask", "a full mask and causality", "a key mask and causality"],
)
def test_each_known_way(target, options, poison):
    q, k, v = (target.randn(1, 1, n, 8, grad=False) for n in (2, 3, 3))
    for tensor in (k, v):
        tensor[:, :, 1 : 3 if "is_causal" in options else 2] = poison
    options = options | {"attn_mask": options["attn_mask"].to(target.device)}
    assert all(x.isfinite().all() for x in results(lambda *x: ops.attention(*x, **options), q, k, v))
