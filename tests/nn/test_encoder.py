import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vitfast
from tests.support.twins import MASK, assert_close, tiny_bert, tiny_vit, twins
from vitfast import ops
from vitfast.bert import BertModel
from vitfast.nn import KeyValueCache, encode, encoder_of
from vitfast.nn._layouts import visible_keys
from vitfast.vit import ViTModel


def stack(pre_norm, device="cpu"):
    model_class, config = (ViTModel, tiny_vit()) if pre_norm else (BertModel, tiny_bert())
    return {"encoder": encoder_of(twins(model_class, config, device)[0])}


@pytest.mark.parametrize("pre_norm", [False, True])
@given(
    batch=st.integers(1, 4),
    length=st.integers(1, 9),
    full=st.tuples(*[st.booleans()] * 3),
    mask_kind=st.sampled_from([None, "bool", "additive"]),
    rows=st.sampled_from(["first", "visible", 0.0, 0.3, 1.0]),
)
def test_skipping_work_changes_no_row_and_no_gradient(pre_norm, batch, length, full, mask_kind, rows):
    shape = [size if whole else 1 for size, whole in zip((batch, 2, length), full, strict=True)]
    visible = (torch.rand(*shape, length) < 0.8) & (torch.rand(shape[0], 1, 1, length) < 0.6)
    masks = {
        None: None,
        "bool": visible,
        "additive": torch.randn(visible.shape).masked_fill(~visible, -math.inf),
    }
    mask, rows = masks[mask_kind], rows if isinstance(rows, str) else torch.rand(batch, length) < rows
    hidden, model = torch.randn(batch, length, 32, requires_grad=True), stack(pre_norm)

    everything = encode(hidden=hidden, mask=mask, **model).hidden
    if isinstance(rows, torch.Tensor):
        expected = everything[rows]
    elif rows == "first":
        expected = everything[:, :1]
    else:
        expected = everything if mask is None else everything * visible_keys(mask)[..., None]
    found = encode(hidden=hidden, mask=mask, rows=rows, **model)

    torch.testing.assert_close((found.hidden, found.first), (expected, everything[:, 0]), atol=1e-4, rtol=0)
    if isinstance(rows, torch.Tensor):
        assert torch.equal(found.positions, rows.flatten().nonzero()[:, 0])
    assert_close(*(torch.autograd.grad(out.sin().sum(), hidden)[0] for out in (found.hidden, expected)), 1e-4)


@pytest.mark.parametrize("pre_norm", [False, True])
def test_products_cover_only_live_tokens_and_wanted_rows(pre_norm, monkeypatch):
    hidden, mask, products, linear = torch.randn(3, 7, 32), MASK.bool()[:, None, None], [], ops.linear_forward

    def counted(x, weights, *args):
        products.extend(len(x) * weight.numel() for weight in weights)
        return linear(x, weights, *args)

    monkeypatch.setattr(ops, "linear_forward", counted)
    encode(hidden=hidden, mask=mask, rows="first", **stack(pre_norm))
    live, keys_and_values, the_rest = int(MASK.sum()) + 1, 2 * 32 * 32, 2 * 32 * 32 + 2 * 32 * 48
    assert sum(products) == live * (2 * keys_and_values + the_rest) + 3 * the_rest


def test_nan_in_padding_reaches_no_real_token():
    hidden, mask = torch.randn(2, 7, 32), MASK[:2].bool()
    hidden[~mask] = math.nan
    for rows in ("all", "visible"):
        assert (
            encode(hidden=hidden, mask=mask[:, None, None], rows=rows, **stack(False))
            .hidden[mask]
            .isfinite()
            .all()
        )


@pytest.mark.parametrize("mode", ["autograd", "inference", "frozen"])
def test_cache_continues_a_causal_sequence(mode):
    model = twins(BertModel, tiny_bert())[0].eval()
    encoder = encoder_of(vitfast.freeze(model) if mode == "frozen" else model)
    hidden, causal, cache = torch.randn(2, 30, 32), torch.ones(1, 1, 30, 30).tril().bool(), KeyValueCache(2)
    expected = encode(encoder, hidden, causal).hidden
    with torch.set_grad_enabled(mode == "autograd"):
        for start, end in [(0, 4), *((start, start + 2) for start in range(4, 30, 2))]:
            found = encode(encoder, hidden[:, start:end], causal[..., start:end, :end], cache=cache).hidden
            cache.stored = end
            assert_close(found, expected[:, start:end])
