"""`attend` and its two halves: attention on rows of tokens, as an encoder calls it."""

import math
from itertools import accumulate

import pytest
import torch

import vitfast
from vitfast import ops

HEADS, WIDTH = 4, 8
FORMS = {
    "plain": {},
    "masked and causal": {"masked": True, "causal": True},
    "window and groups": {"window": 2, "key_heads": 2},
    "bias": {"biased": True, "masked": True},
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
each_layout = pytest.mark.parametrize("lengths", [(7, 7, 7), (7, 1, 4)], ids=["padded", "packed"])


def problem(
    lengths, dtype, device="cpu", masked=False, biased=False, causal=False, window=None, key_heads=HEADS
):
    """q, k and v as columns of one matrix, and the arguments that follow them, up to dropout_p."""
    rows = torch.randn(sum(lengths), (HEADS + 2 * key_heads) * WIDTH).to(device, dtype).requires_grad_()
    count, longest, offsets = len(lengths), max(lengths), None
    if min(lengths) < longest:
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    mask = (torch.arange(longest, device=device) != 2).expand(count, 1, 1, -1) if masked else None
    bias = torch.randn(1, HEADS, longest, longest).to(device, dtype) if biased else None
    sequences = ops.Sequences(count, offsets, offsets, longest, mask, bias)
    qkv = rows.split([HEADS * WIDTH, key_heads * WIDTH, key_heads * WIDTH], dim=1)
    return qkv, (sequences, WIDTH, 0.3, causal, window)


def by_hand(qkv, lengths, sequences, width, scale, causal, window):
    results = []
    for index, rows in enumerate(zip(*(x.split(lengths) for x in qkv), strict=True)):
        q, k, v = (x.unflatten(1, (-1, width)).transpose(0, 1) for x in rows)
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        length = q.shape[1]
        scores, places = q @ k.mT * scale, torch.arange(length, device=q.device)
        ahead = places - places[:, None]
        hidden = (ahead.abs() > (length if window is None else window)) | (ahead > 0) & causal
        if sequences.mask is not None:
            hidden = hidden | ~sequences.mask[index, :, :, :length]
        if sequences.bias is not None:
            scores = scores + sequences.bias[0, :, :length, :length]
        results.append((scores.masked_fill(hidden, -math.inf).softmax(-1) @ v).transpose(0, 1).flatten(1))
    return torch.cat(results)


def with_gradients(out, inputs):
    return out, *torch.autograd.grad(out, inputs, out.detach())


@each_form
@each_layout
def test_is_attention_within_each_sequence(form, lengths):
    qkv, arguments = problem(lengths, torch.float32, **form)
    inputs = [*qkv, arguments[0].bias.requires_grad_()] if "biased" in form else qkv
    found = with_gradients(ops.attend(*qkv, *arguments, 0.0), inputs)
    torch.testing.assert_close(found, with_gradients(by_hand(qkv, lengths, *arguments), inputs))


@each_form
@each_layout
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_halves_give_the_same_values_and_dropout_mask(form, lengths, backend):
    qkv, arguments = problem(lengths, torch.float64 if backend == "reference" else torch.float32, **form)
    with vitfast.backend(backend):
        assert ops.has_attend_backward(qkv[0], WIDTH, arguments[0], *arguments[3:])
        torch.manual_seed(0)
        expected = with_gradients(ops.attend(*qkv, *arguments, 0.3), qkv)
        torch.manual_seed(0)
        with torch.no_grad():
            assert ops.attention_kernel(qkv[0], WIDTH, arguments[0], *arguments[3:]) == backend
            out, saved = ops.attend_forward(backend, *qkv, *arguments, 0.3, True)
            found = out, *ops.attend_backward(backend, out, saved, *arguments, 0.3)
    torch.testing.assert_close(found, expected)


@each_layout
def test_a_learned_bias_does_not_change_the_dropout_mask(lengths):
    qkv, (sequences, *arguments) = problem(lengths, torch.float32, biased=True)
    table, results = sequences.bias.requires_grad_(), []
    for learns in (True, False):
        torch.manual_seed(0)
        with torch.set_grad_enabled(learns):
            sequences = sequences._replace(bias=table * 2)
            assert ops.has_attend_backward(qkv[0], WIDTH, sequences, False, None) != learns
            results.append(ops.attend(*qkv, sequences, *arguments, 0.3))
    assert torch.equal(*results)


@each_layout
@pytest.mark.filterwarnings("ignore::vitfast.FallbackWarning")
def test_is_traceable(lengths):
    qkv, arguments = problem(lengths, torch.float32, masked=True, biased=True, window=3, key_heads=1)
    qkv = [x.detach().requires_grad_() for x in qkv]

    def attend(*qkv):
        return ops.attend(*qkv, *arguments, 0.0)

    expected = with_gradients(attend(*qkv), qkv)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled(*qkv), qkv), expected)
    out, pull_back = torch.func.vjp(attend, *qkv)
    torch.testing.assert_close((out, *pull_back(out)), expected)
