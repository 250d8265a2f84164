"""The encoder's ops under autocast, torch.compile, and the rest of torch's machinery."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import vitfast
from tests.support.calls import ALL, DIFFERENTIABLE, call, trainable

each_op = pytest.mark.parametrize("name", DIFFERENTIABLE)


def with_gradients(function, arguments):
    out = function(arguments)
    leaves = [value for value in arguments.values() if value.requires_grad]
    return out, *torch.autograd.grad(out.float().sin().sum(), leaves)


@each_op
def test_autocast_gives_the_reference_dtypes(main_target, name):
    def run(arguments):
        with torch.autocast(main_target.device, torch.bfloat16):
            return call(name, arguments)

    arguments = trainable(name, main_target.device)
    found = with_gradients(run, arguments)
    with vitfast.backend("reference"):
        for ours, expected in zip(found, with_gradients(run, arguments), strict=True):
            torch.testing.assert_close(ours, expected, atol=0.05 * expected.abs().max().item(), rtol=0)


@each_op
def test_compiled_whole_with_dynamic_shapes(main_target, name):
    def run(arguments):
        return call(name, arguments)

    torch.compiler.reset()
    arguments = trainable(name, main_target.device)
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, arguments), with_gradients(run, arguments))


@each_op
def test_registrations_pass_opcheck(name):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "vitfast":
                calls.append((op, tuple(x.detach() if torch.is_tensor(x) else x for x in args)))
            return op(*args, **kwargs or {})

    with Record():
        with_gradients(lambda arguments: call(name, arguments), trainable(name))
    assert len(calls) >= 2
    for op, args in calls:
        torch.library.opcheck(op, args, test_utils=["test_schema", "test_faketensor"])


@each_op
def test_meta_tensors_give_shapes(name):
    assert call(name, trainable(name, "meta")).shape == call(name, trainable(name)).shape


@pytest.mark.parametrize("name", ALL)
def test_calls_from_several_threads(name):
    problems = [ALL[name]() for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda arguments: call(name, arguments), problems))
    torch.testing.assert_close(found, [call(name, arguments) for arguments in problems], atol=0, rtol=0)


def test_a_program_exported_by_version_0_1_gives_its_answers():
    """It calls every registered forward op, by the schema that it was saved with."""
    folder = Path(__file__).parents[1] / "data" / "v1"
    program = torch.export.load(folder / "exported_ops.pt2")
    found = program.module()(*program.example_inputs[0])
    expected = load_file(folder / "exported_ops_answers.safetensors")
    torch.testing.assert_close({str(index): answer for index, answer in enumerate(found)}, expected)
