import pytest
import torch
from torch.nn import functional as F

from tests.support.targets import DTYPES
from vitfast.ops import _linear
from vitfast.ops._derived import Derived


@pytest.fixture(params=[None, "AVX2", "AVX512"])
def capability(request, monkeypatch):
    """Every route can run on any x86 processor; only the choice between them differs."""
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    monkeypatch.setattr(_linear, "_capability", lambda: request.param)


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
    weight, derived, spare = torch.randn(24, 40).to(stored).T, Derived(), _linear.Spare()
    for shape in [(24,), (1, 24), (2, 9, 24), (300, 24)]:
        x = torch.randn(*shape[:-1], 48).to(stored)[..., ::2]
        for bias, gelu in [(None, False), (torch.randn(80).to(stored)[::2], True)]:
            with torch.autocast("cpu", dtype, enabled=dtype != stored):
                for kept in [(None, None), (derived, spare)]:
                    found = _linear.linear(x, weight, bias, gelu, *kept)
                    assert_rounded(found, exact(x, weight, bias, gelu), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients(capability, dtype):
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in [(20, 8), (5, 8), (5,)]]
    found = torch.autograd.grad(_linear.linear(*inputs, True, Derived()).sum(), inputs)
    for pair in zip(found, torch.autograd.grad(exact(*inputs, True).sum(), inputs), strict=True):
        assert_rounded(*pair, dtype)


def test_no_rows(capability):
    assert _linear.linear(torch.randn(0, 8), torch.randn(5, 8), None).shape == (0, 5)


@pytest.mark.parametrize("x", [torch.ones(20, 7), torch.ones(20, 8, dtype=torch.bfloat16)])
def test_a_mismatch_is_an_error(capability, x):
    with pytest.raises(RuntimeError, match=r"shape|dtype"):
        _linear.linear(x, torch.ones(5, 8), None)
