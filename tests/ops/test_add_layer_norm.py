import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import layer_norm, rms_norm

import vitfast
from tests.support.targets import DTYPES, Target
from vitfast import ops
from vitfast.ops._accuracy import check_against_reference


def norm_inputs(target, shape, dtype=torch.float32, without=()):
    shapes = {"x": shape, "residual": shape} | dict.fromkeys(["weight", "bias", "x_bias"], shape[-1:])
    return {name: None if name in without else target.randn(*s, dtype=dtype) for name, s in shapes.items()}


def test_reference_is_torch():
    inputs = norm_inputs(Target("reference", "cpu"), (2, 5, 12))
    x, residual, weight, bias, x_bias = inputs.values()
    with vitfast.backend("reference"):
        out, total = ops.add_layer_norm(**inputs, eps=0.1, prenorm=True)
    torch.testing.assert_close(total, x + x_bias + residual)
    torch.testing.assert_close(out, layer_norm(total, (12,), weight, bias, 0.1))
    with vitfast.backend("reference"):
        out = ops.add_layer_norm(**inputs, eps=0.1, rms=True)
    torch.testing.assert_close(out, rms_norm(total, (12,), weight, 0.1) + bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("prenorm", [False, True])
@pytest.mark.parametrize(
    "shape", [(3, 23, 768), (1, 1), (130, 33), (2, 2050), (7, 4100), (17,), (0, 8)], ids=str
)
def test_shapes(target, dtype, prenorm, shape):
    inputs = norm_inputs(target, shape, dtype)
    check_against_reference(ops.add_layer_norm, **inputs, dropout_p=0.1, prenorm=prenorm)


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(8, 200)),
    without=st.sets(st.sampled_from(["residual", "weight", "bias", "x_bias"])),
    dropout_p=st.sampled_from([0.0, 0.3]),
    prenorm=st.booleans(),
    rms=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_random_problems(target, shape, without, dropout_p, prenorm, rms, dtype):
    inputs = norm_inputs(target, shape, dtype, without)
    check_against_reference(ops.add_layer_norm, **inputs, dropout_p=dropout_p, prenorm=prenorm, rms=rms)


@pytest.mark.parametrize("out_dtype", [None, torch.bfloat16])
def test_narrow_x_joins_a_float32_stream(target, out_dtype):
    inputs = norm_inputs(target, (9, 40)) | {"x": target.randn(9, 40, dtype=torch.bfloat16)}
    check_against_reference(ops.add_layer_norm, **inputs, prenorm=True, out_dtype=out_dtype)
    out, total = ops.add_layer_norm(**inputs, prenorm=True, out_dtype=out_dtype)
    assert (out.dtype, total.dtype) == (out_dtype or torch.float32, torch.float32)


def test_only_the_sum_is_used(target):
    inputs = norm_inputs(target, (4, 24), without=("weight", "bias"))
    check_against_reference(lambda **x: ops.add_layer_norm(**x, prenorm=True)[1], **inputs)


def test_large_mean_does_not_cancel_the_variance(target):
    x = (target.randn(4, 768) + 1000).detach().requires_grad_()
    check_against_reference(ops.add_layer_norm, x=x, residual=None, weight=None)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t().contiguous().t(),
        lambda x: torch.stack([x, x], dim=-1)[..., 1],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["transposed", "stepped", "expanded"],
)
def test_any_strides(target, view):
    def strided(**inputs):
        out, total = ops.add_layer_norm(**{name: view(x) for name, x in inputs.items()}, prenorm=True)
        return out.sum(0), total.t()  # the gradients arrive expanded and transposed

    check_against_reference(strided, **norm_inputs(target, (5, 24)))


@pytest.mark.real_gpu("a kernel's indexing")
def test_offsets_past_32_bits(main_target):
    buffer = torch.empty(2**31 + 4096, dtype=torch.float16, device=main_target.device)  # barely touched
    far = buffer.as_strided((3, 64), (2**30 + 16, 1)).copy_(torch.randn(3, 64))
    assert torch.equal(*(ops.add_layer_norm(x, x, None) for x in (far, far.contiguous())))


@pytest.mark.parametrize("dtype", DTYPES)
def test_same_values_with_and_without_autograd(target, dtype):
    inputs = norm_inputs(target, (6, 40), dtype)
    with torch.no_grad():
        inference = ops.add_layer_norm(**inputs)
    assert torch.equal(inference, ops.add_layer_norm(**inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_narrow_value_converts_as_torch_does(target, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(64, -1).to(target.device)
    for residual in (torch.zeros_like(every), every.roll(1, 1), every.roll(1, 0) / 4096):
        _, total = ops.add_layer_norm(every, residual, None, prenorm=True)
        torch.testing.assert_close(total, every + residual, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_constant_row_is_zero(target, dtype):
    x = target.tensor([[100.0], [0.1], [-37.5]], dtype).repeat(1, 768)
    assert not ops.add_layer_norm(x, None, None, eps=1e-12).any()


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["result", "sum", "both"])
@pytest.mark.parametrize(
    ("dropout_p", "without"), [(0.3, ()), (0.0, ()), (0.0, ("residual", "x_bias", "bias"))], ids=str
)
def test_the_two_passes_are_the_op(main_target, rms, used, dropout_p, without):
    inputs = norm_inputs(main_target, (9, 20), without=without)
    inputs["x"] = main_target.randn(9, 20, dtype=torch.bfloat16 if dropout_p else torch.float32)
    check_passes(inputs, rms, used, dropout_p)


@pytest.mark.parametrize("rms", [False, True])
def test_the_two_passes_in_float64(rms):
    inputs = norm_inputs(Target("reference", "cpu"), (9, 20), torch.float64)
    with pytest.warns(vitfast.FallbackWarning, match="float64"):
        check_passes(inputs, rms, (0, 1), 0.3)


def check_passes(inputs, rms, used, dropout_p):
    x, residual, weight, bias, x_bias = inputs.values()
    torch.manual_seed(1)
    expected = ops.add_layer_norm(**inputs, eps=0.1, dropout_p=dropout_p, prenorm=True, rms=rms)
    upstream = [torch.randn_like(expected[i]) if i in used else None for i in range(2)]
    backend = ops.norm_backend(x, x.shape[1])
    with torch.no_grad():
        for saves in (False, True):
            torch.manual_seed(1)
            *found, saved = ops.norm_forward(
                backend, x, x_bias, residual, weight, bias, 0.1, rms, dropout_p, None, True, saves
            )
            torch.testing.assert_close(found, list(expected), atol=0, rtol=0)
        dtypes = x.dtype, None if residual is None else residual.dtype
        grads = ops.norm_backward(backend, *upstream, saved, 0.1, rms, dropout_p, *dtypes)
    assert (grads[1] is None) == (residual is None)
    loss = sum((expected[i] * upstream[i]).sum() for i in used)
    for tensor, grad in zip((x, residual, x_bias, weight, bias), grads, strict=True):
        if tensor is not None:
            (exact,) = torch.autograd.grad(loss, tensor, retain_graph=True, materialize_grads=True)
            torch.testing.assert_close(grad, exact)
