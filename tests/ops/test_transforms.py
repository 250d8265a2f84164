"""Under each of torch's transforms, tracers and modes, an op gives what its reference gives."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import vitfast
from tests.support.calls import ALL, DIFFERENTIABLE, call, trainable
from vitfast import ops

each_op = pytest.mark.parametrize("name", DIFFERENTIABLE)


def of_first_argument(name):
    arguments = DIFFERENTIABLE[name]()
    key, first = next(iter(arguments.items()))
    return lambda value: call(name, arguments | {key: value}), first


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def batched_gradients(function, x):
    out = function(x := x.clone().requires_grad_())
    rows = torch.stack([out.detach(), out.detach().cos()])
    return torch.vmap(lambda row: torch.autograd.grad(out, x, row, retain_graph=True))(rows)


TRANSFORMS = {
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sin().sum())(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),)),
    "vmap": lambda function, x: torch.vmap(function)(torch.stack([x, x.cos()])),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
    "dual": dual,
    "batched gradients": batched_gradients,
    "jit.trace": lambda function, x: torch.jit.trace(function, x, check_trace=False)(x.cos()),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("transform", TRANSFORMS)
@each_op
def test_the_reference_serves_a_transform(name, transform):
    function, x = of_first_argument(name)
    function(x)  # a plan that was made outside must not be used inside
    with pytest.warns(vitfast.FallbackWarning):
        found = TRANSFORMS[transform](function, x)
    with vitfast.backend("reference"):
        torch.testing.assert_close(found, TRANSFORMS[transform](function, x), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_does_not_keep_offsets_or_counts():
    q, k, v = torch.randn(3, 9, 2, 8)
    first, second = torch.tensor([0, 2, 9]), torch.tensor([0, 6, 9])
    traced = torch.jit.trace(ops.attention_packed, (q, k, v, first))
    torch.testing.assert_close(traced(q, k, v, second), ops.attention_packed(q, k, v, second))

    boxes, scores, _ = ALL["nms"]().values()
    traced = torch.jit.trace(lambda boxes: ops.nms(boxes, scores, 0.3), boxes)
    assert traced(boxes[:1].repeat(9, 1)).tolist() == [scores.argmax()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in DIFFERENTIABLE),
        ("attention", {"dropout_p": 0.3, "is_causal": True}),
        ("add_layer_norm", {"dropout_p": 0.3, "prenorm": True}),
        ("add_layer_norm", {"residual": None, "x_bias": None}),
    ],
)
def test_second_derivatives(name, options):
    arguments = trainable(name) | options
    leaves = [value for value in arguments.values() if getattr(value, "requires_grad", False)]

    def derivatives():
        torch.manual_seed(0)
        outputs = call(name, arguments)
        loss = sum(out.sin().sum() for out in (outputs if isinstance(outputs, tuple) else [outputs]))
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    with pytest.warns(vitfast.FallbackWarning, match="second derivative"):
        found = derivatives()
    with vitfast.backend("reference"):
        torch.testing.assert_close(found, derivatives(), atol=2e-3, rtol=1e-3)


class Dispatched(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(str(op))
        return op(*args, **kwargs or {})


class Called(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [Dispatched, Called])
@pytest.mark.parametrize("name", ALL)
def test_a_mode_sees_the_op_even_after_it_was_planned(name, kind):
    arguments, mode = ALL[name](), kind()
    expected, mode.seen = [call(name, arguments) for _ in range(3)][-1], []
    with mode:
        assert ops.interception()
        found = call(name, arguments)
    assert any(seen.startswith("vitfast.") for seen in mode.seen)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", ALL)
def test_an_eager_call_skips_the_dispatcher(name):
    arguments = ALL[name]()
    with torch.autograd.profiler.profile() as profile:
        call(name, arguments)
    assert not [event.name for event in profile.function_events if event.name.startswith("vitfast::")]


def test_a_default_device_is_no_interception():
    with torch.device("cpu"):
        assert ops.interception() is None
