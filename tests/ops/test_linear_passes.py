"""The dense product's two passes, as a layer's own autograd node calls them."""

import pytest
import torch
from torch.nn import functional as F

from vitfast import ops
from vitfast.ops._accuracy import check_against_reference
from vitfast.ops._forcing import requested
from vitfast.ops._linear import native


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx, activation, x, residual, *parameters):
        ctx.weights, ctx.activation, ctx.dtypes = (
            parameters[::2],
            activation,
            (ops.autocast_dtype(x), x.dtype),
        )
        outs, ctx.saved = ops.linear_forward(
            x, ctx.weights, parameters[1::2], activation, residual, ctx.dtypes[0], True
        )
        return x.clone(), *outs

    @staticmethod
    def backward(ctx, so_far, *grads):
        needs, before = ctx.needs_input_grad, so_far.clone()
        grad_x, weights, biases = ops.linear_backward(
            grads,
            ctx.saved,
            ctx.weights,
            ctx.activation,
            *ctx.dtypes,
            so_far,
            needs[1],
            needs[3::2],
            needs[4::2],
        )
        assert torch.equal(so_far, before)
        pairs = zip(weights, biases, strict=True)
        return None, grad_x, grads[0] if needs[2] else None, *(grad for pair in pairs for grad in pair)


def products(x, activation=None, residual=None, **named):
    parameters = list(named.values())
    if requested() != "reference":
        return Node.apply(activation, x, residual, *parameters)
    pairs = zip(parameters[::2], parameters[1::2], strict=True)
    outs = [ops.ACTIVATIONS[activation](F.linear(x, *pair)) for pair in pairs]
    return x.clone(), *(out if residual is None else out + residual for out in outs)


def leaves(**shapes):
    return {name: shape and (torch.randn(shape) / 4).requires_grad_() for name, shape in shapes.items()}


@pytest.fixture(params=["kernel", "torch"])
def route(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(native, "serves", lambda *_: False)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_one_product_with_its_epilogue(route, activation, autocast):
    inputs = leaves(x=(21, 40), residual=(21, 300), weight=(300, 40), bias=(300,))
    inputs = {name: x.detach().bfloat16().float().requires_grad_() for name, x in inputs.items()}
    with torch.autocast("cpu", enabled=autocast):
        check_against_reference(products, **inputs, activation=activation)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 150])
def test_several_products_of_one_input(route, rows, autocast):
    inputs = leaves(x=(rows, 70), q=(96, 70), q_bias=(96,), k=(33, 70), k_bias=None, v=(33, 70), v_bias=(33,))
    inputs["q"].requires_grad_(False)
    with torch.autocast("cpu", enabled=autocast):
        check_against_reference(products, **inputs)


def test_float64():
    inputs = [x.double() for x in leaves(x=(3, 4), residual=(3, 5), weight=(5, 4), bias=(5,)).values()]
    assert torch.autograd.gradcheck(lambda *tensors: Node.apply("gelu", *tensors), inputs)


def test_a_fixed_weight_keeps_nothing(route):
    arguments = torch.randn(3, 4), [torch.randn(5, 4)], [None], None, None, torch.float32
    assert all(tensor is None for tensor in ops.linear_forward(*arguments, True)[1])
    assert ops.linear_forward(*arguments, False)[1] == ()
