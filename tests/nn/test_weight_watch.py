"""No write to a watched weight goes unseen, and one that nobody can write is never read."""

import copy
import ctypes
import pickle
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from vitfast import ops
from vitfast.nn import WeightWatch


def mapped(values, folder):
    safetensors.torch.save_file({"weight": values}, folder / "weights")
    return safetensors.torch.load_file(folder / "weights")["weight"]


def made_for_inference(values, _):
    with torch.inference_mode():
        return nn.Parameter(values.clone(), requires_grad=False)


def once_seen_by_numpy(values, _):
    values.numpy()
    return values


STORAGES = {
    "plain": lambda values, _: values,
    "mapped": mapped,
    "inference": made_for_inference,
    "once seen by numpy": once_seen_by_numpy,
    "shared": lambda values, _: values.share_memory_(),
}


def parameter(storage, folder):
    values = STORAGES[storage](torch.randn(40, 24), folder)
    return values if isinstance(values, nn.Parameter) else nn.Parameter(values, requires_grad=False)


def fused_step(weight):
    weight.grad = torch.ones(weight.shape)
    torch.optim.Adam([weight], fused=True).step()


def swap_two_values(weight):
    weight.data[7, 3:5] = weight.data[7, 3:5].flip(0)


WRITES = {
    "data": lambda weight: weight.data[7, 3].add_(1),
    "a swap": swap_two_values,
    "numpy": lambda weight: weight.detach().numpy()[7, 3:4].fill(9),
    "dlpack": lambda weight: np.from_dlpack(weight)[7, 3:4].fill(9),
    "storage": lambda weight: weight.untyped_storage()[100:104].fill_(9),
    "address": lambda weight: ctypes.memset(weight.data_ptr() + 100, 9, 4),
    "out": lambda weight: torch.add(torch.ones(40, 24), 1, out=weight),
    "foreach": lambda weight: torch._foreach_mul_([weight], 2),
    "fused Adam": fused_step,
    "new data": lambda weight: setattr(weight, "data", torch.ones(40, 24)),
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen(storage, write, tmp_path):
    weight = parameter(storage, tmp_path)
    watch = WeightWatch([weight])
    assert watch.stands()
    with torch.inference_mode(storage == "inference"):
        WRITES[write](weight)
    assert not watch.stands()
    assert not watch.stands()


def tied(weight):
    other = torch.empty(0)
    other.data = weight
    return other


ALIASES = {
    "view": (lambda weight: weight.data[3], torch.Tensor.zero_),
    "numpy": (lambda weight: weight.detach().numpy(), lambda array: array.fill(0)),
    "storage": (lambda weight: weight.untyped_storage(), lambda storage: storage.fill_(0)),
    "tied": (tied, torch.Tensor.zero_),
}


@pytest.mark.parametrize("storage", ["plain", "mapped"])
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_write_through_an_alias_that_then_goes_is_seen(alias, early, storage, tmp_path):
    weight, (take, write) = parameter(storage, tmp_path), ALIASES[alias]
    held = [take(weight)] if early else []
    watch = WeightWatch([weight])
    held = held or [take(weight)]
    assert watch.stands()
    assert watch.compared == 1
    write(held.pop())
    assert not watch.stands()


def test_a_write_by_the_memorys_owner_is_seen():
    array = np.ones((4, 4), np.float32)
    watch = WeightWatch([nn.Parameter(torch.from_numpy(array))])
    array[1, 2] = 0
    assert not watch.stands()


def test_a_write_to_the_mapped_file_is_seen(tmp_path):
    weight = parameter("mapped", tmp_path)
    before, watch, written = weight.clone(), WeightWatch([weight]), (tmp_path / "weights").stat().st_ctime_ns
    while (tmp_path / "weights").stat().st_ctime_ns == written:  # the file system's clock is coarse
        with open(tmp_path / "weights", "r+b") as file:
            file.seek(-4, 2)
            file.write(bytes(4))
    assert not watch.stands()
    assert not torch.equal(weight, before)


def test_a_write_to_a_buffer_is_seen():
    watch = WeightWatch([buffer := torch.ones(4)])
    buffer.data[1] = 0
    assert not watch.stands()


@pytest.mark.parametrize("storage", [name for name in STORAGES if name != "shared"])
def test_a_weight_that_nobody_can_write_is_not_read(storage, tmp_path):
    weight = parameter(storage, tmp_path)
    watch = WeightWatch([weight])
    weight.detach().numpy().sum()
    assert watch.stands()
    with mock.patch.object(ops, "digest_of_values", side_effect=AssertionError), torch.no_grad():
        nn.functional.linear(torch.ones(weight.shape[1], dtype=weight.dtype), weight)
        assert watch.stands()


def test_a_parameter_is_plain_in_copies_and_once_nobody_watches():
    weight = nn.Parameter(torch.randn(3, 3))
    first, second = WeightWatch([weight]), WeightWatch([weight])
    for clone in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert type(clone) is nn.Parameter
        assert torch.equal(clone, weight)
    del first
    weight.data[0, 0] = 7
    assert not second.stands()
    del second
    assert type(weight) is nn.Parameter


def test_a_watched_weight_can_be_made_another_parameter():
    weight = nn.Parameter(torch.randn(3, 3), requires_grad=False)
    watch = WeightWatch([weight])
    twin = nn.Parameter(weight)
    assert isinstance(twin, nn.Parameter)
    assert twin.requires_grad
    assert type(weight.detach()) is torch.Tensor
    assert watch.stands()
    twin.data[0, 0] = 7
    assert not watch.stands()


def test_a_watched_weight_meets_another_subclass():
    class Tagged(torch.Tensor):
        pass

    weight = nn.Parameter(torch.randn(3, 3), requires_grad=False)
    watch, x = WeightWatch([weight]), torch.eye(3).as_subclass(Tagged)
    assert type(out := nn.functional.linear(x, weight)) is Tagged
    assert torch.equal(out, weight.T)
    weight.copy_(x)
    assert not watch.stands()
