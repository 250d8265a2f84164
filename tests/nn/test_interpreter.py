"""The autograd node of a run of steps, beside the same steps op by op."""

import copy
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vitfast
from tests.support.families import FAMILIES, build, inputs_for
from tests.support.twins import assert_close
from vitfast.nn import run_by_ops
from vitfast.nn._interpreter import Schedule, context_for, interpret
from vitfast.nn._lowering import Stage
from vitfast.ops import Attention, Batch, Call, Dense, Norm, Pick, Product, Rotate

TOKENS, WIDTH = 5, 4


def every_kind(new, joined, dropout_p=0.0):
    """`new(*shape)` makes a parameter. Weights are `joined` side by side, or apart with grouped key heads."""

    def dense(outputs):
        return Dense(new(outputs, WIDTH), new(outputs))

    qkv = (dense(3 * WIDTH),) if joined else (dense(WIDTH), dense(2), dense(2))
    expansion = (dense(2 * WIDTH),) if joined else (dense(WIDTH), dense(WIDTH))
    return [
        Product(("q", "k", "v"), "hidden", qkv),
        Norm(("normed q",), "q", 2, new(2), None, 1e-3, rms=True),
        Rotate(("rotated q",), "normed q", "cos", "sin"),
        Attention(("mixed",), "rotated q", "k", "v", 2, 0.7, causal=joined, window=1, dropout_p=dropout_p),
        Pick(("some mixed",), "mixed"),
        Pick(("some hidden",), "hidden"),
        Product(
            ("branch",), "some mixed", (Dense(new(WIDTH, WIDTH)),), factor=new(WIDTH) if joined else None
        ),
        Norm(
            ("x", "sum"),
            "branch",
            WIDTH,
            new(WIDTH),
            new(WIDTH),
            1e-3,
            False,
            new(WIDTH),
            "some hidden",
            dropout_p,
        ),
        Product(("wide",), "x", expansion, "silu", gated=True),
        Product(("inner",), "wide", (dense(WIDTH),), "gelu", residual="x"),
        Product(("out",), "inner", (dense(WIDTH),), factor=new(WIDTH), residual="sum"),
    ]


def problem(joined, dtype, dropout_p=0.0):
    """The steps for some tensors, those tensors, and a batch for the first."""
    tensors = [torch.randn(TOKENS, WIDTH, dtype=dtype)]
    every_kind(lambda *shape: tensors.append(torch.randn(shape, dtype=dtype)), joined)
    angles, offsets = torch.randn(2, TOKENS, 2, dtype=dtype), torch.tensor([0, 2, 5], dtype=torch.int32)

    def steps_and_batch(hidden, *parameters):
        inputs, rest = {"hidden": hidden, "cos": angles[0], "sin": angles[1]}, iter(parameters)
        picks = {
            "chosen": torch.tensor([1, 2, 4]),
            "chosen_offsets": torch.tensor([0, 1, 3], dtype=torch.int32),
        }
        return every_kind(lambda *_: next(rest), joined, dropout_p), Batch(inputs, 2, offsets, **picks)

    return steps_and_batch, [tensor.requires_grad_() for tensor in tensors]


def run_by_nodes(steps, result, batch, joins_attention=True):
    schedule = Schedule([Stage(steps, result, [])])
    return interpret(schedule, dict(batch.inputs), context_for(batch, TOKENS), schedule.runs(joins_attention))


def nodes_of(tensor):
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.name() for node in found if "AccumulateGrad" not in node.name()]


@pytest.mark.filterwarnings("ignore::vitfast.FallbackWarning")
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("joined", [False, True])
def test_gradcheck(joined, dropout_p):
    make, tensors = problem(joined, torch.float64, dropout_p)

    def function(*tensors):
        torch.manual_seed(1)
        steps, batch = make(*tensors)
        return run_by_nodes(steps, "out", batch)

    assert nodes_of(function(*tensors)) == ["StepsBackward"]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("joined", [False, True])
def test_any_leaf_and_any_fixed_tensors_give_the_gradients_of_the_ops(joined, seed):
    torch.manual_seed(seed)
    make, tensors = problem(joined, torch.float32, dropout_p=0.25 * (seed % 2))
    learned = [
        tensor for tensor in tensors if tensor.requires_grad_(bool(torch.rand(()) < 0.4)).requires_grad
    ]
    steps, batch = make(*tensors)
    steps.insert(seed, Call(("unread",), ("hidden",), torch.sin))
    results = []
    for run in (run_by_ops, lambda *args: run_by_nodes(*args, joins_attention=seed % 3 > 0)):
        torch.manual_seed(1)
        out = run(steps, "out", batch)
        results.append([out, *torch.autograd.grad(out.sin().sum(), learned)])
    for pair in zip(*results, strict=True):
        assert_close(*pair, 1e-4)


def test_a_write_between_the_passes_is_an_error():
    make, tensors = problem(False, torch.float32)
    steps, batch = make(*tensors)
    out = run_by_nodes(steps, "out", batch)
    tensors[1].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("clip", "siglip", "siglip2", "blip", "mpnet")]
)
def test_a_layer_is_one_node(family):
    def nodes(layers):
        depth = "n_layers" if family == "distilbert" else "num_hidden_layers"
        return nodes_of(
            vitfast.fuse(build(family, **{depth: layers}, use_cache=False))(**inputs_for(family))[0]
        )

    assert sorted(nodes(4)) == sorted([*nodes(3), "StepsBackward"])


@pytest.mark.parametrize("family", ["bert", "vit"])
def test_gradients_arrive_layer_by_layer(family):
    model, arrived = vitfast.fuse(build(family)), []
    for index, layer in enumerate(next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))):
        for matrix in (parameter for parameter in layer.parameters() if parameter.dim() == 2):
            matrix.register_post_accumulate_grad_hook(lambda _, index=index: arrived.append(index))
    model(**inputs_for(family))[0].sum().backward()
    assert [index for index, _ in itertools.groupby(arrived)] == [2, 1, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_again(reentrant):
    model, embeds = vitfast.fuse(build("bert")).train(), torch.randn(2, 6, 32, requires_grad=True)
    results = []
    for run in (lambda function, x: function(x), lambda *args: checkpoint(*args, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        run(lambda x: model(inputs_embeds=x).pooler_output, embeds).sum().backward()
        results.append([parameter.grad for parameter in model.encoder.parameters()])
    for pair in zip(*results, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast_is_as_close_to_float32_as_the_originals(family):
    original, inputs = build(family), inputs_for(family)

    def step(model, is_cast):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_cast):
            out = model(**inputs)[0]
        grads = torch.autograd.grad(out.float().sin().sum(), list(model.parameters()), materialize_grads=True)
        return out, torch.cat([grad.flatten() for grad in grads])

    exact, eager, ours = (
        step(original, False),
        step(original, True),
        step(vitfast.fuse(copy.deepcopy(original)), True),
    )
    assert ours[0].dtype == eager[0].dtype
    for found, peer, expected in zip(ours, eager, exact, strict=True):
        assert (found - expected).norm() < 2 * (peer - expected).norm()


@pytest.mark.filterwarnings("ignore:.*batching rule")
@pytest.mark.parametrize("family", ["bert", "eurobert"])
def test_a_vectorized_jacobian(family):
    original, tokens = build(family), torch.randn(1, 3, 32)

    def jacobian(model):
        return torch.autograd.functional.jacobian(
            lambda x: model(inputs_embeds=x)[0][0, 0, :2], tokens, vectorize=True
        )

    assert_close(jacobian(vitfast.fuse(copy.deepcopy(original))), jacobian(original))
