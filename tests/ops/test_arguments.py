"""Whatever Python passes, an op gives the reference's answer or an error. This also runs under sanitizers."""

import random
import warnings

import pytest
import torch

import vitfast
from tests.support.calls import ALL, DIFFERENTIABLE, call
from tests.support.targets import CPU_TARGETS

TENSOR_ARGUMENTS = [
    (name, key) for name, make in ALL.items() for key, value in make().items() if torch.is_tensor(value)
]


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(("name", "key"), TENSOR_ARGUMENTS)
def test_a_wrong_tensor_is_named(name, key):
    arguments = ALL[name]()
    good, first = arguments[key], next(iter(arguments))
    wrong = [good.tolist(), good.to(torch.complex64), good.to_sparse(), freed(good)]
    wrong += [] if key == first else [good.to("meta"), good[(None,) * 4]]
    for value in wrong:
        with pytest.raises((TypeError, ValueError), match=rf"\b{key}\b"):
            call(name, arguments | {key: value})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *(("attention", "dropout_p", value) for value in (-0.1, 1.5, float("nan"), "0.1", None)),
        ("attention", "scale", float("nan")),
        ("attention", "is_causal", 0.5),
        ("add_layer_norm", "eps", -1),
        ("add_layer_norm", "out_dtype", torch.int32),
    ],
)
def test_a_wrong_setting_is_named(name, key, value):
    with pytest.raises((TypeError, ValueError), match=key):
        call(name, ALL[name]() | {key: value})


def mutate(tensor, rng):
    dim = rng.randrange(tensor.dim()) if tensor.dim() else None
    if dim is None or tensor.numel() == 0:
        return tensor
    size, flip = tensor.shape[dim], list(reversed(range(tensor.dim())))
    return rng.choice(
        [
            lambda: tensor.permute(flip).contiguous().permute(flip),
            lambda: torch.stack([tensor, tensor], dim=-1)[..., 1],
            lambda: tensor.narrow(dim, 0, 1).expand_as(tensor),
            lambda: tensor.narrow(dim, 1, rng.randrange(size)),
            lambda: torch.cat([tensor, tensor], dim),
            lambda: tensor.select(dim, 0),
            lambda: tensor.to(rng.choice([torch.float16, torch.bfloat16, torch.int32, torch.bool])),
        ]
    )()


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("place", CPU_TARGETS)
def test_random_shapes_strides_and_dtypes(place, fences, name):
    rng, served = random.Random(name), 0
    for _ in range(150):
        arguments = ALL[name]()
        for key in rng.choices([key for key in arguments if (name, key) in TENSOR_ARGUMENTS], k=2):
            arguments[key] = mutate(arguments[key], rng)
        leaves = [
            value for value in arguments.values() if name in DIFFERENTIABLE and value.is_floating_point()
        ]
        try:
            with place.active(), warnings.catch_warnings(action="ignore"):
                for leaf in leaves:
                    leaf.requires_grad_()
                found = call(name, arguments)
        except (TypeError, ValueError):
            continue
        except RuntimeError as error:
            if "forced" not in str(error):
                raise
            continue
        with vitfast.backend("reference"):
            torch.testing.assert_close(found, call(name, arguments), atol=0.05, rtol=0.02)
        if leaves:
            found.sum().backward()
            assert all(leaf.grad.isfinite().all() for leaf in leaves)
        served += 1
    assert served >= 10
