"""What is kept for a signature serves only the calls that it is right for."""

import pytest
import torch

import vitfast
from tests.support.calls import ALL, DIFFERENTIABLE, call
from vitfast import ops
from vitfast.ops import _signatures


def test_arguments_are_examined_once_for_each_signature():
    seen = []
    plan = _signatures.per_signature(lambda *arguments: seen.append(arguments) or len(seen))
    x, y = torch.zeros(2, 4, 8)
    different = [
        (x, y),
        (x, None),
        (x, y.t()),
        (x, y[:2]),
        (x, y.half()),
        (x, torch.zeros(33)[1:].view(4, 8)),
        (x, y.clone().requires_grad_()),
        *((x, value) for value in (1, 1.0, True, "1", torch.half, [y], [1])),
    ]
    for _ in range(2):
        assert [plan(*arguments) for arguments in different] == list(range(1, len(different) + 1))
    assert plan(torch.ones(4, 8), torch.ones(4, 8)) == 1
    for state in (torch.no_grad(), torch.autocast("cpu"), vitfast.backend("native")):
        with state:
            assert plan(x, y) == len(seen) > len(different)
            different.append(state)


def test_a_variant_leaves_out_the_number_of_tokens():
    def variant(rows, width=32, dtype=torch.float32, start=0):
        return _signatures.variant(torch.zeros(rows, width, dtype=dtype)[:, start:], rows + 1)

    assert variant(5) == variant(6) == variant(100, 64)
    others = variant(1), variant(15), variant(5, 33), variant(5, dtype=torch.half), variant(5, start=1)
    assert len({variant(5), *others}) == 6


def test_a_cache_is_bounded():
    seen = []
    check = _signatures.per_signature(lambda number: seen.append(number) or True)
    for number in (*range(_signatures.MOST_ENTRIES + 1), 0):
        check(number)
    assert seen.count(0) == 2


@pytest.mark.parametrize("name", ALL)
def test_later_calls_have_their_own_values_and_results(name):
    problems = [ALL[name]() for _ in range(3)]
    found = [call(name, arguments) for arguments in problems]
    with vitfast.backend("reference"):
        torch.testing.assert_close(found, [call(name, arguments) for arguments in problems])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_freed_tensor_is_refused_after_a_good_call(name):
    arguments = DIFFERENTIABLE[name]()
    call(name, arguments)
    key, first = next(iter(arguments.items()))
    first.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match=f"{key} has had its storage"):
        call(name, arguments)


def test_a_lazily_negated_tensor_is_read_as_negated():
    x = torch.randn(4, 8, dtype=torch.complex64)
    ops.add_layer_norm(x.imag, None, None)
    torch.testing.assert_close(
        ops.add_layer_norm(x.conj().imag, None, None), -ops.add_layer_norm(x.imag, None, None)
    )
