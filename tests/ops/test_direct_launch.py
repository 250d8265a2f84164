"""A direct launch is the ordinary launch, byte for byte. These tests read what the mock driver gets."""

from contextlib import contextmanager

import pytest
import torch

import vitfast
from tests.support import mock_gpu
from vitfast import ops
from vitfast.ops import _library, _signatures
from vitfast.ops._attention.sharing import shared_mask
from vitfast.ops._triton import device as launcher

pytestmark = pytest.mark.mock_gpu
if mock_gpu.IS_ACTIVE:
    from tests.support.mock_gpu import device


def empty(*shape, dtype=torch.bfloat16, gpu=0):
    return torch.empty(shape, dtype=dtype, device=gpu, requires_grad=dtype.is_floating_point)


def attention(tokens=37):
    q, k, v = empty(2, tokens, 3, 2, 16).permute(2, 0, 3, 1, 4)
    return ops.attention, q, k, v, empty(2, 1, 1, tokens, dtype=torch.bool)


def packed_with_dropout(tokens=37):
    offsets = empty(4, dtype=torch.int32)
    return lambda x: ops.attention_packed(x, x, x, offsets, dropout_p=0.1), empty(tokens, 2, 16)


def norm(tokens=37, gpu=0):
    return ops.add_layer_norm, *(empty(*shape, gpu=gpu) for shape in [(tokens, 48)] * 2 + [(48,)] * 2)


def patches(batch=2):
    return ops.patch_embed, empty(batch, 3, 17, 16).detach(), empty(32, 3, 8, 8), empty(32), empty(1, 1, 32)


def step(op, *tensors):
    out = op(*tensors)
    upstream = torch.empty_like(out)
    return out, upstream, *torch.autograd.grad(out, [x for x in tensors if x.requires_grad], upstream)


@contextmanager
def ordinary_launches(monkeypatch):
    """Gives the names of the kernels that go through Triton's own launch."""
    names, launch = [], launcher._ordinary_launch
    with monkeypatch.context() as patch:
        patch.setattr(launcher, "_ordinary_launch", lambda *args: names.append(args[0]) or launch(*args))
        yield names


def observed(op, *tensors):
    """A step's launches, torch's too, and where its results lie. torch reuses the last step's addresses."""
    before = device.state.launches
    with device.noting_launches() as launches:
        results = [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in step(op, *tensors)]
    return launches, device.state.launches - before, results


def numbered(launches, count, results, known):
    """With each address replaced by its order of appearance, since buffers may lie elsewhere in each step."""
    blocks = [range(s["address"], s["address"] + s["total_size"]) for s in torch.cuda.memory_snapshot()]
    numbers = {tensor.data_ptr(): i for i, tensor in enumerate(known)}

    def name(value):
        address = int.from_bytes(value, "little")
        return numbers.setdefault(address, len(numbers)) if any(address in b for b in blocks) else value

    launches = [launch._replace(parameters=[*map(name, launch.parameters)]) for launch in launches]
    return launches, count, [(numbers.get(address), *layout) for address, *layout in results]


@pytest.fixture
def no_reuse(monkeypatch):
    """Keeps every buffer, so that no two share an address."""
    kept, allocate = [], _library.empty_on_gpu
    monkeypatch.setattr(_library, "empty_on_gpu", lambda *layout: kept.append(allocate(*layout)) or kept[-1])


@pytest.mark.parametrize("make", [attention, packed_with_dropout, norm, patches])
def test_the_driver_receives_the_same_bytes_at_a_new_size(monkeypatch, no_reuse, make):
    first, (op, *tensors) = make(37), make(75)
    step(*first)
    with ordinary_launches(monkeypatch) as ordinary:
        direct = numbered(*observed(op, *tensors), tensors)
        assert not ordinary
        gpu = launcher.gpu_of(tensors[0].device)._replace(launch_key=None)
        monkeypatch.setattr(launcher, "gpu_of", lambda _: gpu)
        assert direct == numbered(*observed(op, *tensors), tensors)
        assert len(ordinary) == len(direct[0]) > 1


def test_whatever_triton_compiles_in_selects_the_kernel():
    """Alignment, a stride of 1, of 16 or past 32 bits, a dtype, an absent tensor and a constant."""
    whole, weight = empty(4, 96).detach(), empty(32).detach()
    views = whole[:, :32], whole[:, 1:33], whole[:, :64:2], whole.view(-1)[:132].view(4, 33)[:, :32]
    far = whole[:1].as_strided((1, 32), (2**31, 1))
    calls = [(x, None, None) for x in (*views, far, views[0].float(), whole[:, :16])]
    calls += [(views[0], None, weight), (views[0], None, None, weight)]

    def functions(before):
        with device.noting_launches() as launches:
            for arguments in calls:
                before()
                ops.add_layer_norm(*arguments)
        return [launch.function for launch in launches]

    ordinary = functions(_signatures.forget)
    assert functions(lambda: None) == functions(lambda: None) == ordinary
    assert len(set(ordinary)) == len(calls)


def test_a_launch_follows_the_stream_and_the_device_of_its_tensors():
    arguments = norm(gpu=1)
    step(*arguments)
    side = torch.cuda.Stream(1)
    with torch.cuda.stream(side), torch.cuda.device(0), device.noting_launches() as launches:
        results = step(*arguments)
    assert {(launch.gpu, launch.stream) for launch in launches} == {(1, side.cuda_stream)}
    assert {result.device.index for result in results} == {1}


def test_a_launch_follows_the_tf32_setting(default_precision):
    images, weight = empty(1, 1, 4, 4, dtype=torch.float32), empty(16, 1, 4, 4, dtype=torch.float32)
    with device.noting_launches() as launches:
        for precision in ("highest", "highest", "high", "high", "highest"):
            torch.set_float32_matmul_precision(precision)
            ops.patch_embed(images, weight)
    assert [launch.function == launches[0].function for launch in launches] == [
        True,
        True,
        False,
        False,
        True,
    ]


def test_an_unchecked_triton_keeps_the_ordinary_launch(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.99.0")
    assert launcher.gpu_of.__wrapped__(torch.device("cuda", 0)).launch_key is None


def test_layers_that_share_a_mask_list_its_keys_once():
    op, *operands, mask = attention()

    def listings(mask):
        with device.noting_launches() as launches:
            for _ in range(3):
                step(op, *operands, mask)
        return sum(launch.kernel == "attention_list_keys" for launch in launches)

    assert [listings(shared_mask(mask)), listings(shared_mask(mask)), listings(mask)] == [1, 1, 6]


def test_a_compiled_model_launches_directly(monkeypatch):
    op, *tensors = norm()
    compiled = torch.compile(op, backend="eager", fullgraph=True)
    with vitfast.backend("triton"):
        compiled(*tensors)
        with ordinary_launches(monkeypatch) as ordinary, device.noting_launches() as launches:
            compiled(*tensors)
    assert (len(launches), ordinary) == (1, [])
