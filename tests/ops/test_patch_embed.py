import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.targets import DTYPES, Target
from vitfast import ops
from vitfast.ops._accuracy import check_against_reference


def embedding(target, images, patch, features, dtype=torch.float32, without=()):
    _, channels, height, width = images
    tokens = (height // patch[0]) * (width // patch[1]) + ("cls_token" not in without)
    shapes = {
        "images": images,
        "weight": (features, channels, *patch),
        "bias": (features,),
        "cls_token": (1, 1, features),
        "pos_embed": (1, tokens, features),
    }
    return {name: target.randn(*shape, dtype=dtype) for name, shape in shapes.items() if name not in without}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("images", "patch", "features"),
    [
        ((2, 3, 64, 48), (16, 16), 200),
        ((1, 3, 28, 42), (14, 14), 50),
        ((3, 1, 36, 40), (4, 2), 33),
        ((1, 5, 7, 9), (3, 2), 16),
        ((1, 1, 1, 1), (1, 1), 1),
        ((0, 3, 8, 8), (4, 4), 8),
    ],
    ids=str,
)
def test_shapes(target, dtype, images, patch, features):
    check_against_reference(ops.patch_embed, **embedding(target, images, patch, features, dtype))


@given(
    batch=st.integers(1, 3),
    channels=st.integers(1, 4),
    patch=st.tuples(st.integers(1, 9), st.integers(1, 17)),
    extra=st.tuples(st.integers(0, 20), st.integers(0, 20)),
    features=st.integers(1, 70),
    without=st.sets(st.sampled_from(["bias", "cls_token", "pos_embed"])),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_random_problems(target, batch, channels, patch, extra, features, without, dtype):
    images = batch, channels, patch[0] + extra[0], patch[1] + extra[1]
    check_against_reference(ops.patch_embed, **embedding(target, images, patch, features, dtype, without))


def test_the_yardstick_is_not_onednns_convolution(monkeypatch):
    """With AMX it gives NaN for some small bf16 problems."""
    convolve = torch.nn.functional.conv2d

    def as_with_amx(*args, **kwargs):
        return convolve(*args, **kwargs) * (torch.nan if torch.backends.mkldnn.enabled else 1)

    monkeypatch.setattr(torch.nn.functional, "conv2d", as_with_amx)
    inputs = embedding(Target("native", "cpu"), (1, 3, 7, 9), (3, 3), 5, torch.bfloat16)
    check_against_reference(ops.patch_embed, **inputs)
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize("wanted", ["images", "weight", "bias", "cls_token", "pos_embed"])
def test_one_gradient_alone(target, wanted):
    inputs = embedding(target, (2, 3, 8, 8), (4, 4), 10)
    check_against_reference(ops.patch_embed, **{n: x.requires_grad_(n == wanted) for n, x in inputs.items()})


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x,
        lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
        lambda x: torch.stack([x, x], dim=-1)[..., 1],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["channels_last", "transposed", "stepped", "expanded"],
)
def test_any_strides(target, view):
    def strided(**inputs):
        return ops.patch_embed(**{name: view(x) for name, x in inputs.items()})

    check_against_reference(strided, **embedding(target, (2, 3, 32, 32), (16, 8), 24))


def test_gradient_with_zero_strides(target):
    inputs = embedding(target, (2, 3, 32, 32), (8, 8), 24)
    check_against_reference(lambda **x: ops.patch_embed(**x).sum(dim=(1, 2)), **inputs)


@pytest.mark.real_gpu("a kernel's indexing")
def test_offsets_past_32_bits(main_target):
    buffer = torch.empty(2**31 + 4096, dtype=torch.float16, device=main_target.device)  # barely touched
    far = buffer.as_strided((3, 3, 8, 8), (2**30 + 16, 64, 8, 1)).copy_(torch.randn(3, 3, 8, 8))
    weight = main_target.randn(16, 3, 4, 4, dtype=torch.float16)
    outputs = [ops.patch_embed(images, weight) for images in (far, far.contiguous())]
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(out.sum(), weight)[0] for out in outputs))


def test_float32_addends_widen_the_result(target):
    inputs = embedding(target, (2, 3, 8, 8), (4, 4), 10)
    inputs |= embedding(target, (2, 3, 8, 8), (4, 4), 10, torch.bfloat16, ("bias", "cls_token", "pos_embed"))
    check_against_reference(ops.patch_embed, **inputs)
    assert ops.patch_embed(**inputs).dtype == torch.float32
