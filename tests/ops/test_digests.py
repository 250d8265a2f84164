"""What the watch on frozen weights asks of a tensor."""

import pytest
import torch

from vitfast import ops
from vitfast.ops._signatures import signature


@pytest.mark.parametrize("count", [1, 3, 16, 17, 100])
def test_a_digest_changes_with_any_bit_swap_or_pair_of_signs(count):
    values = torch.randn(count)
    changed = [values]
    for i in range(count):
        for bit in range(32):
            changed.append(values.clone())
            changed[-1].view(torch.uint8)[4 * i + bit // 8] ^= 1 << bit % 8
        for j in range(i):
            changed += [values.clone(), values.clone()]
            changed[-2][[i, j]] = values[[j, i]]
            changed[-1][[i, j]] *= -1
    assert len({ops.digest_of_values(tensor) for tensor in changed}) == len(changed)
    assert ops.digest_of_values(values.clone()) == ops.digest_of_values(values)


def test_a_digest_tells_where_in_zeros_a_value_lies():
    assert len({ops.digest_of_values(row) for row in torch.eye(300)}) == 300


def test_a_digest_covers_what_a_view_spans_and_no_more():
    whole = torch.randn(6, 10)
    view = whole[1:5, 2:8].t()
    before = ops.digest_of_values(view)
    whole[1, 1] = whole[4, 8] = 0
    assert ops.digest_of_values(view) == before
    whole[4, 7] = 0
    assert ops.digest_of_values(view) != before
    whole.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="storage"):
        ops.digest_of_values(view)


def test_memory_is_owned_unless_it_lies_in_an_array_a_buffer_or_a_file(tmp_path):
    tensor = torch.zeros(8)
    assert ops.owns_memory(tensor)
    array, address = tensor.numpy(), tensor.data_ptr()
    assert ops.owns_memory(tensor)
    assert not torch._C._is_cow_tensor(tensor)
    assert tensor.data_ptr() == address
    (tmp_path / "file").write_bytes(bytes(32))
    assert not ops.owns_memory(torch.from_file(str(tmp_path / "file"), size=8))
    assert not ops.owns_memory(torch.from_numpy(array))
    assert not ops.owns_memory(torch.frombuffer(bytearray(32), dtype=torch.float32))


def test_each_view_is_a_user_of_the_storage():
    tensor = torch.zeros(8)
    users = ops.StorageUsers([tensor])
    (alone,), views = users(), [tensor[1:], tensor.data]
    assert users() == [alone + 2]
    views.clear()
    assert users() == [alone]
    del tensor
    assert users() == [0]


def test_a_registered_subclass_is_read_as_a_parameter():
    calls = []

    class Watched(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return torch.nn.Parameter.__torch_function__(function, types, args, kwargs or {})

    weight, x = torch.nn.Parameter(torch.randn(8), requires_grad=False), torch.randn(3, 8)
    plain = signature(weight), ops.digest_of_values(weight), ops.add_layer_norm(x, None, weight).tolist()
    weight.__class__ = Watched
    assert signature(weight) is None
    ops.register_plain_parameter(Watched)
    assert plain == (
        signature(weight),
        ops.digest_of_values(weight),
        ops.add_layer_norm(x, None, weight).tolist(),
    )
    assert not calls
    weight.sum()
    assert calls
