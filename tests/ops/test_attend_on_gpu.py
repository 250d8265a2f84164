"""Which kernel serves `attend` on a GPU, and that each gives the answers."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import vitfast
from tests.ops.test_attend import FORMS, WIDTH, by_hand, problem, with_gradients
from tests.support import mock_gpu
from tests.support.mock_gpu import flash
from vitfast import ops
from vitfast.ops import _backends, _signatures, _verification
from vitfast.ops._attention import op, sequences, torch_kernels
from vitfast.ops._triton import table

pytestmark = pytest.mark.gpu

PADDED, PACKED = (7, 7, 7), (7, 1, 4)
BF16, F32 = torch.bfloat16, torch.float32


@pytest.fixture
def kernels(monkeypatch):
    """A list that grows by the name of each kernel that runs a forward pass."""
    names = []

    def note(name, owner, attribute):
        real = getattr(owner, attribute)
        monkeypatch.setattr(owner, attribute, lambda *args: names.append(name) or real(*args))

    note("ours", op.forward, "_launch")
    note("flash", torch_kernels, "flash_forward")
    note("sdpa", torch_kernels, "sdpa")
    return names


def with_flash():
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])


def check(kernel, kernels, lengths, dtype, form):
    """The answers, and one kernel and one dropout mask however the call is made."""
    qkv, arguments = problem(lengths, dtype, "cuda", **form)
    tolerance = {"atol": 0.1, "rtol": 0.05} if dtype == BF16 else {"atol": 1e-4, "rtol": 1e-4}
    expected = with_gradients(by_hand(qkv, lengths, *arguments), qkv)
    torch.testing.assert_close(with_gradients(ops.attend(*qkv, *arguments, 0.0), qkv), expected, **tolerance)

    def seeded(function, *more):
        torch.manual_seed(0)
        return function(*qkv, *arguments, 0.3, *more)

    kernels.clear()
    expected = with_gradients(seeded(ops.attend), qkv)
    chosen = ops.attention_kernel(qkv[0], WIDTH, arguments[0], *arguments[3:])
    forward = partial(ops.attend_forward, chosen)
    with torch.no_grad():
        assert torch.equal(seeded(ops.attend), expected[0])
        assert torch.equal(seeded(forward, False)[0], expected[0])
        if ops.has_attend_backward(qkv[0], WIDTH, arguments[0], *arguments[3:]):
            out, saved = seeded(forward, True)
            found = out, *ops.attend_backward(chosen, out, saved, *arguments, 0.3)
            torch.testing.assert_close(found, expected, **tolerance)
    assert set(kernels) == {kernel}


@pytest.mark.parametrize(
    ("kernel", "lengths", "dtype", "form"),
    [
        ("flash", PACKED, BF16, {}),
        ("flash", PACKED, BF16, {"window": 2, "key_heads": 2}),
        ("flash", PACKED, BF16, {"causal": True}),
        ("ours", PACKED, F32, {}),
        ("ours", PACKED, BF16, {"masked": True}),
        ("ours", PACKED, BF16, {"biased": True}),
        ("sdpa", PADDED, F32, {"causal": True, "key_heads": 2}),
        ("ours", PADDED, BF16, {"window": 2}),
        ("ours", PADDED, BF16, {"masked": True}),
    ],
    ids=str,
)
def test_kernel_of_each_call(kernels, kernel, lengths, dtype, form):
    with with_flash(), flash.with_values() if mock_gpu.IS_ACTIVE else nullcontext():
        check(kernel, kernels, lengths, dtype, form)


@pytest.mark.parametrize("form", [{}, {"causal": True, "key_heads": 2}], ids=str)
def test_the_halves_call_flash_just_where_sdpa_would(monkeypatch, form):
    qkv, arguments = problem(PADDED, BF16, "cuda", **form)
    choose = partial(ops.attention_kernel, qkv[0], WIDTH, arguments[0], *arguments[3:])
    expected = with_gradients(by_hand(qkv, PADDED, *arguments), qkv)
    with with_flash(), flash.with_values() if mock_gpu.IS_ACTIVE else nullcontext(), torch.no_grad():
        assert choose() == "flash"
        out, saved = ops.attend_forward("flash", *qkv, *arguments, 0.0, True)
        found = out, *ops.attend_backward("flash", out, saved, *arguments, 0.0)
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.05)
    monkeypatch.setattr(torch_kernels, "_SDPA_CHOICE", lambda *_, **__: SDPBackend.CUDNN_ATTENTION.value)
    with with_flash():
        assert choose() == "sdpa"


@pytest.mark.parametrize(("causal", "kernel"), [(False, "flash"), (True, "ours")])
def test_flash_gets_no_causality_where_queries_are_fewer(kernels, causal, kernel):
    (q, k, v), (batch, *_) = problem(PACKED, BF16, "cuda")
    batch = batch._replace(q_offsets=batch.k_offsets.new_tensor([0, 2, 2, 3]))
    with with_flash(), flash.with_values() if mock_gpu.IS_ACTIVE else nullcontext():
        ops.attend(q[:3], k, v, batch, WIDTH, 0.3, causal, None, 0.0)
    assert kernels == [kernel]


@pytest.mark.parametrize(("lengths", "peer"), [(PADDED, "sdpa"), (PACKED, "flash")])
def test_ours_serves_up_to_its_longest_win(monkeypatch, lengths, peer):
    architecture = int("{}{}".format(*torch.cuda.get_device_capability()))
    monkeypatch.setattr(table, "LONGEST_WIN", {(architecture, "half", lengths is PACKED): 7})
    (q, _, _), (batch, *_) = problem(lengths, BF16, "cuda")
    with with_flash():
        chosen = [sequences._kernel(q, 64, batch._replace(longest=keys), False, None) for keys in (7, 8)]
    assert chosen == ["ours", peer]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("cause", ["no Triton", "a failed check"])
def test_sequences_stay_padded_for_sdpa(kernels, monkeypatch, cause, form):
    like = torch.empty(0, device="cuda")
    assert ops.attends_packed(like, WIDTH)
    if cause == "no Triton":
        monkeypatch.setattr(_backends, "_triton_problem", lambda: "Triton is not installed")
        _signatures.forget()
    else:
        _verification.failed_ops.add("attention")
        ops.give_up_failed_kernels()
    with pytest.warns(vitfast.FallbackWarning, match="left to torch"):
        assert not ops.attends_packed(like, WIDTH)
    check("sdpa", kernels, PADDED, F32, form)
