"""The gradient mask's cases for `vitfast selftest`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from vitfast.ops._accuracy import Case, check_exactly
from vitfast.ops._checks import FLOATS
from vitfast.ops._gradient_mask.api import masked_grad_merge
from vitfast.ops._gradient_mask.mask import SCOPES, GradientMask

_SHAPES = [(300, 1001), (64,), (), *[(n, 3) for n in range(10)]]


def merge_cases(device: torch.device) -> Iterator[Case]:
    for dtype in FLOATS[:3]:
        texts, images = _gradients(dtype), _gradients(dtype)
        one = texts[0], images[0], torch.rand(_SHAPES[0]) < 0.5
        yield f"one tensor, {dtype}", partial(check_exactly, device, masked_grad_merge, *one)
        yield f"a model, {dtype}", partial(check_exactly, device, _merged, *texts, *images)


def prune_cases(device: torch.device) -> Iterator[Case]:
    for dtype in FLOATS[:3]:
        for scope in SCOPES:
            yield f"{scope}, {dtype}", partial(check_exactly, device, _pruned, scope, *_gradients(dtype))


def _gradients(dtype: torch.dtype) -> list[Tensor]:
    return [torch.randn(shape).to(dtype) for shape in _SHAPES]


def _merged(*grads: Tensor) -> list[Tensor | None]:
    texts, images = grads[: len(_SHAPES)], grads[len(_SHAPES) :]
    mask = GradientMask(texts)
    mask.prune_(texts, 0.5)
    return mask.merge_(texts, images)


def _pruned(scope: str, *grads: Tensor) -> list[Tensor]:
    mask = GradientMask(grads, scope)
    for fraction in (0.1, 0.4):
        mask.prune_(grads, fraction)
    return mask.to_dense()
