"""The gradient mask's kernels as torch ops, with the arguments of their references."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._backends import has_kernel
from vitfast.ops._gradient_mask import reference
from vitfast.ops._gradient_mask.bits import WORD_BITS
from vitfast.ops._verification import Sample, Trial


def _native(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(_library.kernels(__package__, "native"), name)(*args)


def _allocate_merge(text: Any, image: Any, mask: Tensor) -> Tensor:
    return _library.empty(mask.shape, image if text is None else text)


def _miniature_merge(text: Any, image: Any, mask: Tensor) -> list[Any]:
    grad = Sample((1001,), (image if text is None else text).dtype)
    return [grad, grad, Sample((1001,), torch.bool)]


def _miniature_model(tensors: int) -> tuple[list[Sample], Sample]:
    """Gradients of every dtype, of ten words each, and their mask."""
    dtypes = [torch.float32, torch.bfloat16, torch.float16] * (tensors // 3)
    return [Sample((10 * WORD_BITS,), dtype) for dtype in dtypes], Sample((10 * tensors,), torch.int32)


def _miniature_merge_(texts: list[Tensor], *_: Any) -> list[Any]:
    grads, words = _miniature_model(3 if len(texts) <= 8 else 9)  # which launch with tables of two sizes
    return [grads, grads, words, list(range(0, 10 * len(grads), 10))]


def _miniature_prune_(words: Tensor, grads: Any, counts: list[int], quotas: list[int]) -> list[Any]:
    samples, mask = _miniature_model(3)
    return [mask, samples, [10 * WORD_BITS] * 3, [50] * (3 if len(quotas) > 1 else 1)]


merge = _library.Op(
    "_masked_grad_merge(Tensor? text, Tensor? image, Tensor mask) -> Tensor",
    _allocate_merge,
    _native("merge"),
    trial=Trial("masked_grad_merge", _miniature_merge, lambda out, *args: out.copy_(reference.merge(*args))),
)
merge_ = _library.Op(
    "_mask_merge_(Tensor(a!)[] texts, Tensor?[] images, Tensor words, int[] offsets) -> ()",
    lambda *_: None,
    lambda _, *args: _native("merge_")(*args),
    trial=Trial("masked_grad_merge", _miniature_merge_, lambda _, *args: reference.merge_(*args)),
)
prune_ = _library.Op(
    "_mask_prune_(Tensor(a!) words, Tensor?[] grads, int[] counts, int[] quotas) -> Tensor",
    lambda words, *_: _library.empty((), words, torch.int64),
    _native("prune_"),
    trial=Trial("mask_prune", _miniature_prune_, lambda out, *args: out.copy_(reference.prune_(*args))),
)


def merge_if_plain(texts: list[Any], images: list[Any], words: Tensor, shapes: Tensor) -> bool:
    """A short cut for `merge_`: checking hundreds of gradients in Python takes longer than a GPU's merge."""
    may_run = has_kernel("masked_grad_merge", words) and merge_.is_trusted(texts, images, words)
    return bool(may_run and _native("merge_if_plain")(texts, images, words, shapes))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[2])


def _gradients(ctx: Any, grad: Tensor, merge: Callable[..., Tensor] = merge) -> tuple[Tensor | None, ...]:
    (mask,), (for_text, for_image, *_) = ctx.saved_tensors, ctx.needs_input_grad
    return merge(grad, None, mask) if for_text else None, merge(None, grad, mask) if for_image else None, None


_library.differentiate(
    merge, "masked_grad_merge", _save, _gradients, functools.partial(_gradients, merge=reference.merge)
)
