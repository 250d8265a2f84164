"""Attention."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.peers import flex_form, sdpa_forms
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, gpu
from vitfast import ops
from vitfast._bench.measure import assert_agree
from vitfast._bench.work import half_hidden_in_runs, projections, with_gradients


@pytest.mark.parametrize(
    ("batch", "length", "dtype", "reach"),
    [
        cpu(8, 197, BF16, 2),
        cpu(8, 197, F32, 1.5),
        *(cpu(batch, length, F32, None) for batch, length in [(1, 197), (32, 50), (2, 577), (1, 1970)]),
        *(gpu(256, length, BF16, 1) for length in (50, 197, 577)),
        gpu(256, 197, F32, 1),
    ],
)
def test_forward(race, device, tiny, batch, length, dtype, reach):
    q, k, v, _ = projections(*((1, 2, 9) if tiny else (batch, 12, length)), dtype, device)
    race(
        f"Forward, {batch} x 12 x {length} x 64, {SHORT_NAMES[dtype]}",
        partial(ops.attention, q, k, v),
        sdpa_forms(partial(sdpa, q, k, v), device) | flex_form(lambda flex: partial(flex, q, k, v), device),
        reach=reach,
        flops=(4 * q.numel() * length, dtype),
        traffic=4 * q.nbytes,
    )


@pytest.mark.cpu_row
def test_forward_on_one_thread(race, tiny):
    q, k, v, _ = projections(*((1, 2, 9) if tiny else (8, 12, 197)), F32, "cpu")
    name = "Forward, 8 x 12 x 197 x 64, float32"
    race(name, partial(ops.attention, q, k, v), {"SDPA": partial(sdpa, q, k, v)}, threads=1)


@pytest.mark.parametrize(
    ("batch", "length", "dtype", "reach"),
    [
        cpu(8, 197, F32, None),
        *(gpu(256, length, BF16, 1) for length in (50, 197, 577)),
        gpu(256, 197, F32, 1),
    ],
)
def test_forward_and_backward(race, device, tiny, batch, length, dtype, reach):
    *inputs, upstream = projections(*((1, 2, 9) if tiny else (batch, 12, length)), dtype, device)
    inputs = [x.requires_grad_() for x in inputs]
    race(
        f"Forward + backward, {batch} x 12 x {length} x 64, {SHORT_NAMES[dtype]}",
        partial(with_gradients, ops.attention, inputs, upstream),
        sdpa_forms(partial(with_gradients, sdpa, inputs, upstream), device)
        | flex_form(lambda flex: partial(with_gradients, flex, inputs, upstream), device),
        reach=reach,
        flops=(14 * upstream.numel() * length, dtype),
        traffic=12 * upstream.nbytes,
    )


@pytest.mark.parametrize(
    ("batch", "heads", "length", "dtype", "reach"),
    [
        cpu(8, 12, 178, BF16, 7),
        cpu(8, 12, 178, F32, 5),
        *(cpu(1, 2, length, F32, None) for length in (1024, 2048)),  # for how memory grows
        gpu(256, 12, 178, BF16, 2),
    ],
)
def test_masked_with_dropout(race, device, tiny, batch, heads, length, dtype, reach):
    *inputs, upstream = projections(*((1, 2, 9) if tiny else (batch, heads, length)), dtype, device)
    inputs, mask = [x.requires_grad_() for x in inputs], half_hidden_in_runs(*upstream.shape[::2], device)

    def step(attention, dropout_p=0.1):
        return with_gradients(partial(attention, attn_mask=mask, dropout_p=dropout_p), inputs, upstream)

    race(
        f"Forward + backward, {batch} x {heads} x {length} x 64, half the keys masked, dropout 0.1, "
        + SHORT_NAMES[dtype],
        partial(step, ops.attention),
        sdpa_forms(partial(step, sdpa), device),
        reach=reach,
        flops=(14 * upstream.numel() * mask.sum().item() / len(mask), dtype),
        check=lambda: assert_agree(step(ops.attention, 0.0), step(sdpa, 0.0)),
    )


@pytest.mark.parametrize(
    ("batch", "longest", "dtype", "term"),
    [
        cpu(8, 128, F32, "a learned bias"),
        cpu(2, 1024, F32, "a window of 64"),
        gpu(256, 128, BF16, "no mask"),
        gpu(256, 128, BF16, "a learned bias"),
        gpu(32, 1024, BF16, "a window of 64"),
    ],
)
def test_packed_as_an_encoder_calls_it(race, device, tiny, batch, longest, dtype, term):
    """Texts of half the longest to all of it. The peer pads them, and is given one mask for everything."""
    batch, heads, length = (2, 2, 9) if tiny else (batch, 12, longest)
    *padded, upstream = projections(batch, heads, length, dtype, device)
    lengths, places = (
        torch.linspace(length, length / 2, batch).int().to(device),
        torch.arange(length).to(device),
    )
    real, window = places < lengths[:, None], 64 if "window" in term else None
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    visible = real[:, None, None]
    if window:
        visible = (visible | ~real[:, None, :, None]) & ((places - places[:, None]).abs() <= window)
    bias = (
        [torch.randn(1, heads, length, length).to(device, dtype).requires_grad_()] if "bias" in term else []
    )

    def rows(heads):
        return heads.transpose(1, 2)[real].flatten(1)

    def packed(q, k, v, bias=None):
        sequences = ops.Sequences(batch, offsets, offsets, length, None, bias)
        return ops.attend(q, k, v, sequences, 64, 64**-0.5, False, window, 0.0)

    def under_one_mask(q, k, v, bias=None):
        return sdpa(q, k, v, visible if bias is None else torch.where(visible, bias, -torch.inf))

    tokens, padded = [rows(x).requires_grad_() for x in padded], [x.requires_grad_() for x in padded]
    race(
        f"Forward + backward, {batch} texts of up to {longest} tokens, {term}, {SHORT_NAMES[dtype]}",
        partial(with_gradients, packed, tokens + bias, rows(upstream)),
        sdpa_forms(partial(with_gradients, under_one_mask, padded + bias, upstream), device),
        reach=1,
        check=lambda: assert_agree(packed(*tokens, *bias), rows(under_one_mask(*padded, *bias))),
    )


@pytest.mark.gpu_row
def test_host_time(race, device):
    q, k, v, _ = projections(1, 1, 16, BF16, device)
    race("Host time of one tiny call", partial(ops.attention, q, k, v), {"SDPA": partial(sdpa, q, k, v)})
