"""What surrounds a Triton launch: its table, its device and stream, and whether Triton can run at all."""

import sysconfig
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import vitfast
from tests.support.targets import TRITON_TARGET
from vitfast import ops
from vitfast.ops import _backends, _signatures
from vitfast.ops._accuracy import check_against_reference
from vitfast.ops._triton import device, table

# An op, the shapes of its tensors, and its options.
CALLS = {
    "attention": (ops.attention, dict.fromkeys("qkv", (1, 1, 70, 16)), {"dropout_p": 0.1}),
    "patch": (ops.patch_embed, {"images": (2, 3, 20, 28), "weight": (70, 3, 4, 4)}, {}),
    "norm": (ops.add_layer_norm, {"x": (70, 40), "residual": (70, 40), "weight": (40,)}, {"dropout_p": 0.1}),
}
EVERY_TILES = {
    (kernel.partition("_")[0], tiles)
    for entries in (table.COMMON, *table.OVERRIDES.values())
    for (kernel, _), tiles in entries.items()
}

each_op = pytest.mark.parametrize("name", CALLS)


def call(name, where, dtype=torch.float32):
    op, shapes, options = CALLS[name]
    return (
        op,
        {key: torch.randn(shape).to(where, dtype).requires_grad_() for key, shape in shapes.items()},
        options,
    )


def step(op, tensors, options):
    torch.manual_seed(0)
    out = op(**tensors, **options)
    return out.detach(), *torch.autograd.grad(out, list(tensors.values()), out.detach())


@pytest.mark.parametrize("target", [TRITON_TARGET])
@pytest.mark.parametrize(
    ("name", "tiles"),
    sorted(EVERY_TILES),
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else value,
)
def test_tiles_of_every_architecture(target, fences, monkeypatch, name, tiles):
    op, tensors, options = call(name, target.device, torch.bfloat16)
    architecture = device.gpu_of(torch.device(target.device)).architecture
    with target.active(), monkeypatch.context() as patch:
        keys = [key for key in (*table.COMMON, *table.OVERRIDES[90]) if key[0].startswith(name)]
        patch.setitem(table.OVERRIDES, architecture, dict.fromkeys(keys, tiles))
        check_against_reference(op, **tensors, **options)


@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    ids=["high", "medium", "allow_tf32", "fp32_precision"],
)
def test_tf32_follows_each_of_torchs_switches(default_precision, allow):
    assert table.operands_of(torch.float32) == "ieee"
    allow()
    assert table.operands_of(torch.float32) == "tf32"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "patch"])
@pytest.mark.real_gpu("the rounding of tensor cores")
def test_tf32_is_close_and_is_really_used(default_precision, name):
    arguments = call(name, "cuda")
    exact = step(*arguments)
    torch.set_float32_matmul_precision("high")
    for found, expected in zip(step(*arguments), exact, strict=True):
        assert 0 < (found - expected).abs().max() < 1e-2 * expected.abs().max()


def test_launch_happens_on_the_device_of_the_tensors(monkeypatch):
    current, seen = [0], []

    @contextmanager
    def make_current(index):
        current.append(index)
        yield
        current.pop()

    properties = SimpleNamespace(major=8, minor=9, multi_processor_count=58)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "device", make_current)
    monkeypatch.setattr(device, "current_gpu", lambda: current[-1])
    kernel = SimpleNamespace(run=lambda grid, **_: seen.append((current[-1], grid)), fn=None, params=[])
    device.gpu_of.__wrapped__(torch.device("cuda", 1)).launch(kernel, 70_000)
    assert (seen, current) == ([(1, (70_000,))], [0])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_op
def test_gpu_that_is_not_the_current_one(name):
    op, tensors, options = call(name, "cuda:1")
    with torch.cuda.device(0):
        check_against_reference(op, **tensors, **options)
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@each_op
def test_direct_launches_give_the_same_answers(name):
    step(*call(name, "cuda"))
    arguments = call(name, "cuda")
    direct = step(*arguments)
    _signatures.forget()
    torch.testing.assert_close(direct, step(*arguments), atol=0, rtol=0)


@pytest.mark.gpu
@each_op
def test_side_stream(name):
    op, tensors, options = call(name, "cuda")
    expected = step(op, tensors, options)
    late = {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on any other stream would read the zeros
        for key, tensor in tensors.items():
            late[key].copy_(tensor.detach()).requires_grad_()
        found = step(op, late, options)
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (lambda x: ops.attention(x, x, x), (1, 64, 64)),
        (lambda x: ops.add_layer_norm(x, None, None), (4, 1024)),
        (lambda x: ops.patch_embed(x, torch.eye(256).to(x).view(256, 1, 16, 16)), (1, 64, 64)),
    ],
    ids=["attention", "add_layer_norm", "patch_embed"],
)
def test_results_of_more_than_2_to_the_31_elements(op, shape):
    """The other tests of large offsets only read there. This one writes."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GB of free GPU memory")

    def last_results(x):
        out = op(x.requires_grad_())
        return out[-2:].detach().clone(), torch.autograd.grad(out, x, out.detach())[0][-2:].clone()

    x = torch.empty(2**19 + 2, *shape, dtype=torch.float16, device="cuda").normal_()
    found, expected = last_results(x), last_results(x[-2:].detach().clone())
    del x
    torch.cuda.empty_cache()
    torch.testing.assert_close(found, expected)


def no_compiler(patch, empty_folder):
    patch.delenv("CC", raising=False)
    patch.setenv("PATH", str(empty_folder))


def misnamed_compiler(patch, empty_folder):
    patch.setenv("CC", str(empty_folder / "gcc"))


def no_headers(patch, empty_folder):
    patch.setattr(sysconfig, "get_path", lambda *_: empty_folder)


def old_gpu(patch, empty_folder):
    patch.setattr(torch.cuda, "device_count", lambda: 1)
    patch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (no_compiler, "needs a C compiler"),
        (misnamed_compiler, "needs a C compiler"),
        (no_headers, "needs Python's headers"),
        (old_gpu, "compute capability 8.0"),
    ],
)
def test_machine_where_triton_cannot_run(monkeypatch, tmp_path, spoil, reason):
    monkeypatch.setattr(_backends, "_triton_problem", _backends._triton_problem.__wrapped__)
    assert _backends.explain("attention", "cuda")[0] == "triton"
    with FakeTensorMode():
        q = torch.empty(1, 2, 5, 8, device="cuda")
    spoil(monkeypatch, tmp_path)
    with pytest.warns(vitfast.FallbackWarning, match=reason):
        assert _backends.choose("attention", q) == "reference"
    with vitfast.backend("triton"), pytest.raises(RuntimeError, match=reason):
        ops.attention(q, q, q)
