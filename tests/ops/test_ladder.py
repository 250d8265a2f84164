import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from tests.support.targets import CPU_TARGETS, DTYPES
from vitfast.ops import _few_rows, _ladder
from vitfast.ops._derived import Derived


@pytest.fixture(params=[None, "AVX2", "AVX512"])
def capability(request, monkeypatch):
    """Every route can run on any x86 processor; only the choice between them differs."""
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    monkeypatch.setattr(_ladder, "_capability", lambda: request.param)


def exact(x, weight, bias, gelu):
    out = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    return F.gelu(out) if gelu else out


def assert_rounded(found, expected, dtype):
    assert found.dtype == dtype
    assert (found - expected).abs().max() <= 4 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("autocast", [False, True])
def test_every_route_gives_the_product(capability, dtype, autocast):
    stored = torch.float32 if autocast else dtype
    weight, derived, spare = torch.randn(24, 40).to(stored).T, Derived(), _ladder.Spare()
    for shape in [(24,), (1, 24), (2, 9, 24), (300, 24)]:
        x = torch.randn(*shape[:-1], 48).to(stored)[..., ::2]
        for bias, gelu in [(None, False), (torch.randn(80).to(stored)[::2], True)]:
            with torch.autocast("cpu", dtype, enabled=dtype != stored):
                for kept in [(None, None), (derived, spare)]:
                    found = _ladder.linear(x, weight, bias, gelu, *kept)
                    assert_rounded(found, exact(x, weight, bias, gelu), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients(capability, dtype):
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in [(20, 8), (5, 8), (5,)]]
    found = torch.autograd.grad(_ladder.linear(*inputs, True, Derived()).sum(), inputs)
    for pair in zip(found, torch.autograd.grad(exact(*inputs, True).sum(), inputs), strict=True):
        assert_rounded(*pair, dtype)


@pytest.mark.parametrize("in_hardware", [False, True])
def test_emulated_bf16_does_not_count_as_instructions(in_hardware, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: in_hardware)
    assert _ladder._has_instructions.__wrapped__(torch.bfloat16) == in_hardware


def test_no_rows(capability):
    assert _ladder.linear(torch.randn(0, 8), torch.randn(5, 8), None).shape == (0, 5)


@pytest.mark.parametrize("x", [torch.ones(20, 7), torch.ones(20, 8, dtype=torch.bfloat16)])
def test_a_mismatch_is_an_error(capability, x):
    with pytest.raises(RuntimeError, match=r"shape|dtype"):
        _ladder.linear(x, torch.ones(5, 8), None)


@pytest.mark.parametrize("cpu", CPU_TARGETS)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_kernel_for_a_few_rows(cpu, threads, fences, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with cpu.active():
        for rows, columns, depth in itertools.product([1, 2, 3, 4, 10, 23], [1, 2, 7, 100], [1, 16, 45]):
            x, weight = torch.randn(rows, depth), torch.randn(columns, depth)
            for bias, gelu in [(None, False), (torch.randn(columns), True)]:
                error = _few_rows.product(x, weight, bias, gelu) - exact(x, weight, bias, gelu)
                assert (error.abs() <= 3e-7 * (x.abs() @ weight.abs().T + 2)).all()
        values = torch.tensor([*torch.linspace(-20, 20, 4001), 1e30, -1e30, torch.nan])[:, None]
        found = _few_rows.product(torch.ones(1, 1), values, None, True)
        torch.testing.assert_close(
            found, F.gelu(values.double()).float().T, atol=5e-7, rtol=2e-7, equal_nan=True
        )


def test_a_few_rows_stay_visible_to_torchs_transforms():
    x, weight = torch.randn(3, 2, 8), torch.randn(5, 8)
    torch.testing.assert_close(make_fx(lambda x: _ladder.linear(x, weight, None))(x)(-x), -x @ weight.T)
