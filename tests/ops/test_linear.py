"""The dense product: plain and packed weights, at each instruction set."""

import math
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import vitfast
from tests.support import amx
from tests.support.targets import CPU_TARGETS, DTYPES
from vitfast import _C, ops
from vitfast.ops._accuracy import check_against_reference
from vitfast.ops._linear import int8, table
from vitfast.ops._linear.reference import ACTIVATIONS

each_precision = pytest.mark.parametrize("precision", ops.PRECISIONS)


@pytest.fixture(params=[*CPU_TARGETS, *amx.TARGETS])
def cpu(request, fences):
    with request.param.active():
        yield request.param


@pytest.fixture
def native():
    with vitfast.backend("native"):
        yield


def operands(rows, depth, features, dtype=torch.float32, grad=True):
    shapes = {
        "x": (rows, depth),
        "weight": (features, depth),
        "bias": (features,),
        "residual": (rows, features),
    }
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    tensors["weight"] /= math.sqrt(depth)
    return {name: tensor.to(dtype).requires_grad_(grad) for name, tensor in tensors.items()}


def packed_operands(rows, depth, features, precision):
    """Every instruction set agrees on inputs that bf16 holds exactly, whether or not it rounds them."""
    inputs = operands(rows, depth, features, grad=False)
    return inputs | {
        "x": inputs["x"].bfloat16().float(),
        "weight": ops.PackedWeight(inputs["weight"], precision),
    }


def with_gradients(function, inputs):
    out = function(**inputs)
    return out, *torch.autograd.grad(out.float().sin().sum(), list(inputs.values()))


# One of everything; whole tiles; tails on each side; several blocks of the depth; several panels of rows.
SIZES = [(1, 1, 1), (8, 32, 48), (13, 45, 50), (3, 531, 100), (1030, 18, 7)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_plain_weight_and_its_gradients(cpu, dtype):
    for sizes in SIZES:
        check_against_reference(ops.linear, **operands(*sizes, dtype), activation="gelu")
        check_against_reference(ops.linear, **operands(*sizes, dtype) | {"bias": None, "residual": None})


@each_precision
def test_a_packed_weight(cpu, precision):
    for sizes in [*SIZES, (9, 1100, 49), (67, 801, 90)]:
        check_against_reference(ops.linear, **packed_operands(*sizes, precision), activation="gelu")


def test_every_unit_that_fewer_features_leave(cpu):
    """A processor may lack any of them. Each feature is tried alone."""
    features = _C.features()
    for feature in [0, *(1 << bit for bit in range(32) if features >> bit & 1)]:
        _C.use_features(feature)
        for precision in ("bfloat16", "int8"):
            check_against_reference(ops.linear, **packed_operands(13, 531, 50, precision))
        check_against_reference(ops.linear, **operands(13, 45, 50, torch.bfloat16))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_and_its_derivative_at_every_size_of_value(cpu, activation):
    values = torch.cat([torch.linspace(-20, 20, 1001), torch.tensor([1e4, -1e4, 1e12, -1e12])])
    bias, exact = values.clone().requires_grad_(), values.double().requires_grad_()
    found = ops.linear(torch.zeros(1, 1), torch.zeros(len(values), 1), bias, activation=activation)[0]
    expected = ACTIVATIONS[activation](exact)
    torch.testing.assert_close(found, expected.float(), atol=5e-7, rtol=3e-7)
    slopes = torch.autograd.grad(found.sum() + expected.sum(), [bias, exact])
    torch.testing.assert_close(slopes[0], slopes[1].float(), atol=2e-6, rtol=0)
    assert ops.linear(torch.full((1, 1), math.nan), torch.ones(1, 1), activation=activation).isnan()
    huge = torch.tensor([math.inf, 3e38], requires_grad=True)
    found = ops.linear(torch.zeros(1, 1), torch.zeros(2, 1), huge, activation=activation)[0]
    assert torch.equal(found, huge)
    assert torch.autograd.grad(found.sum(), huge)[0].tolist() == [1, 1]


@given(data=st.data())
def test_any_sizes_strides_and_threads(cpu, monkeypatch, data):
    sizes = [data.draw(st.integers(1, most)) for most in (40, 150, 110)]
    threads = data.draw(st.integers(1, 7))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layouts = st.sampled_from(
        [
            lambda x: x,
            lambda x: x.t().contiguous().t(),
            lambda x: torch.stack([x, x], -1)[..., 1],
            lambda x: F.pad(x, (1, 2))[..., 1:-2],
            lambda x: x[:1].expand_as(x),
        ]
    )
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    inputs = {name: data.draw(layouts)(x) for name, x in operands(*sizes, dtype).items()}
    check_against_reference(ops.linear, **inputs, activation=data.draw(st.sampled_from(list(ACTIVATIONS))))


@each_precision
def test_a_rows_bits_depend_neither_on_other_rows_nor_on_threads(cpu, precision, monkeypatch):
    x, weight = torch.randn(70, 200), ops.PackedWeight(torch.randn(250, 200), precision)
    x[3], x[4], x[5] = math.nan, 1e6 * x[4], 0
    alone = torch.stack([ops.linear(row, weight) for row in x[:9]])
    assert alone[3].isnan().all()
    assert alone[4:].isfinite().all()
    assert not alone[5].any()
    for threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        torch.testing.assert_close(ops.linear(x, weight)[:9], alone, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_nan_reaches_no_other_through_a_plain_weight(cpu, dtype):
    x, weight = torch.randn(40, 45).to(dtype), torch.randn(50, 45).to(dtype)
    clean = ops.linear(x, weight)
    x[::2] = math.nan
    assert torch.equal(ops.linear(x, weight)[1::2], clean[1::2])


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("features", [0, 2**32 - 1], ids=["no features", "all features"])
def test_int8_has_the_references_bits_even_at_the_largest_sums(cpu, features, paired, monkeypatch):
    _C.use_features(features)
    monkeypatch.setattr("vitfast.ops._linear.packed.wants_paired_weights", lambda: paired)
    x, weight = torch.randn(75, 2048), torch.randn(50, 2048)
    x[2::2, 77] = 3000  # coarse rows, more than fill a tile
    for rows in (x, weight):  # a run of one value is rotated into 32 of the same size
        rows[:2] = 0
        rows[0, ::32], rows[1, ::32] = 1, -1
    packed = ops.PackedWeight(weight, "int8")
    with vitfast.backend("reference"):
        expected = ops.linear(x, packed)
    torch.testing.assert_close(ops.linear(x, packed), expected, atol=0, rtol=0)
    assert expected[0, :2].tolist() == pytest.approx([64, -64], rel=0.01 if paired else None)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_no_bytes_can_saturate_a_pair_of_int8_weights(scale):
    halves = torch.tensor([[63.5, 63.5], [-63.5, -63.5], [127, -127], [126.5, 0.5], [127, 127]]).repeat(1, 32)
    weights = torch.cat([torch.randn(2000, 64), torch.randn(2000, 64).sign(), int8.rotate(halves)])
    pairs = int8.quantize_weights(scale * weights, paired=True)[0].view(-1, 2)
    assert pairs.abs().max() == 127
    extremes = pairs @ torch.tensor([[255.0, 255, 0], [255, 0, 255]])  # a linear form's lie at the corners
    assert extremes.abs().max() <= 2**15 - 1


def test_a_huge_value_leaves_the_rest_of_its_int8_row_precise(cpu):
    x, weight = torch.randn(9, 1152), torch.randn(96, 1152)
    x[4, 600], weight[:, 576:608] = 7000, 0  # the whole run, whose weights' own rounding would hide the rest
    error = ops.linear(x, ops.PackedWeight(weight, "int8")) - x @ weight.T
    assert (error.norm(dim=1) / (x @ weight.T).norm(dim=1)).max() < 0.04  # with one byte each, it is 1


def test_an_outlier_channel_costs_int8_little():
    x, weight = torch.randn(64, 768), torch.randn(96, 768)
    x[:, 5] = 100
    scale = x.abs().amax(1, keepdim=True) / 127
    by_row_scales = ((x / scale).round() * scale - x) @ weight.T
    error = ops.linear(x, ops.PackedWeight(weight, "int8")) - x @ weight.T
    assert error.norm() < by_row_scales.norm() / 3


@pytest.mark.parametrize(("precision", "share"), [(None, 1), ("bfloat16", 1 / 2), ("int8", 1 / 4)])
def test_a_packed_weight_is_a_copy_of_the_least_size(precision, share):
    weight, x = torch.randn(384, 1536), torch.randn(2, 1536)
    packed = ops.PackedWeight(weight, precision)
    before = ops.linear(x, packed)
    weight.zero_()
    assert torch.equal(ops.linear(x, packed), before)
    assert torch.equal(ops.linear(x, pickle.loads(stored := pickle.dumps(packed))), before)
    assert len(stored) < 1.01 * packed.nbytes
    assert packed.nbytes == pytest.approx(share * weight.nbytes, rel=0.01)


@each_precision
def test_a_gradient_passes_through_a_packed_weight(native, precision):
    x, weight = torch.randn(5, 64, requires_grad=True), torch.randn(20, 64)
    with torch.inference_mode():
        packed = ops.PackedWeight(weight, precision)
    (found,) = torch.autograd.grad(ops.linear(x, packed).sum(), x)
    torch.testing.assert_close(found, weight.sum(0).expand(5, -1), atol=0.15 if precision else 1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(8,), (2, 3, 8), (0, 8), (2, 0, 8)])
@pytest.mark.parametrize("pack", [torch.clone, ops.PackedWeight])
def test_leading_dimensions(shape, pack):
    x, weight, residual = torch.randn(shape), torch.randn(5, 8), torch.randn(*shape[:-1], 5)
    torch.testing.assert_close(ops.linear(x, pack(weight), residual=residual), x @ weight.T + residual)


def test_autocast_gives_the_references_dtypes(native):
    inputs = operands(9, 40, 20)
    with torch.autocast("cpu", torch.bfloat16):
        check_against_reference(ops.linear, **inputs | {"residual": None}, activation="silu")
        assert ops.linear(**inputs).dtype == torch.float32


def test_compiled_whole_with_dynamic_shapes():
    def run(x, weight, bias, residual):
        return ops.linear(ops.linear(x, weight, bias, activation="gelu"), packed, residual=residual)

    torch.compiler.reset()
    inputs, packed = operands(70, 256, 256), ops.PackedWeight(torch.randn(256, 256) / 16)
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(run, inputs))


def test_a_mode_sees_a_registered_op(native):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "vitfast":
                calls.append((op, tuple(x.detach() if torch.is_tensor(x) else x for x in args)))
            return op(*args, **kwargs or {})

    with Record():
        with_gradients(ops.linear, operands(3, 8, 5))
    assert len(calls) == 3
    for op, args in calls:
        torch.library.opcheck(op, args, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.filterwarnings("ignore::vitfast.FallbackWarning")
def test_second_derivatives_and_transforms(monkeypatch):
    monkeypatch.setattr(table, "_SMALLEST_TRAINED", 0)
    inputs = operands(6, 12, 7)
    leaves, packed = list(inputs.values()), ops.PackedWeight(inputs["weight"])

    def derivatives():
        loss = ops.linear(**inputs, activation="gelu").sin().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)
        return first, second, torch.func.jacfwd(lambda x: ops.linear(x, packed))(inputs["x"])

    found = derivatives()
    with vitfast.backend("reference"):
        torch.testing.assert_close(found, derivatives(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.ones(3, 7)),
        ("x", torch.ones(3, 8, dtype=torch.int64)),
        ("x", torch.ones(())),
        ("weight", torch.ones(5, 8, dtype=torch.bfloat16)),
        ("weight", torch.ones(1, 2, 48, 4)),
        ("weight", torch.ones(5, 8, device="meta")),
        ("weight", [[1.0]]),
        ("bias", torch.ones(4)),
        ("bias", torch.ones(5, device="meta")),
        ("residual", torch.ones(1, 5)),
        ("activation", "tanh"),
        ("activation", F.gelu),
    ],
)
def test_a_wrong_argument_is_named(pack, name, value):
    inputs = operands(3, 8, 5, grad=False)
    inputs["weight"] = ops.PackedWeight(inputs["weight"]) if pack else inputs["weight"]
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        ops.linear(**inputs | {name: value})


def test_a_precision_that_cannot_be_had_is_an_error():
    with pytest.raises(ValueError, match="'bfloat16', 'int8'"):
        ops.PackedWeight(torch.ones(2, 2), "int4")
    with pytest.raises(ValueError, match="CPU only"):
        ops.PackedWeight(torch.ones(2, 2, device="meta"), "int8")


@each_precision
def test_a_weight_that_1267b79_pickled_gives_its_answers(cpu, precision):
    stored = torch.load(Path(__file__).parents[1] / "data/1267b79/packed_weights.pt", weights_only=False)
    weight, answer = stored[precision]
    torch.testing.assert_close(ops.linear(stored["x"], weight), answer)
