"""The gradient mask's kernels as torch ops, with the arguments of their references."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._gradient_mask import reference


def _native(name: str) -> Callable[..., None]:
    return lambda *args: getattr(_library.kernels(__package__, "native"), name)(*args)


def _allocate_merge(text: Any, image: Any, mask: Tensor) -> Tensor:
    return _library.empty(mask.shape, image if text is None else text)


merge = _library.Op(
    "_masked_grad_merge(Tensor? text, Tensor? image, Tensor mask) -> Tensor",
    _allocate_merge,
    _native("merge"),
)
merge_ = _library.Op(
    "_mask_merge_(Tensor(a!)[] texts, Tensor?[] images, Tensor words, int[] offsets) -> ()",
    lambda *_: None,
    lambda _, *args: _native("merge_")(*args),
)
prune_ = _library.Op(
    "_mask_prune_(Tensor(a!) words, Tensor?[] grads, int[] counts, int[] quotas) -> Tensor",
    lambda words, *_: _library.empty((), words, torch.int64),
    _native("prune_"),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[2])


def _gradients(ctx: Any, grad: Tensor, merge: Callable[..., Tensor] = merge) -> tuple[Tensor | None, ...]:
    (mask,), (for_text, for_image, *_) = ctx.saved_tensors, ctx.needs_input_grad
    return merge(grad, None, mask) if for_text else None, merge(None, grad, mask) if for_image else None, None


_library.differentiate(
    merge, "masked_grad_merge", _save, _gradients, functools.partial(_gradients, merge=reference.merge)
)
