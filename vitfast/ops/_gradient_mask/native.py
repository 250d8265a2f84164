"""Merging and pruning in the extension. Its kernels take contiguous tensors, so any other is copied."""

from typing import Any

import torch
from torch import Tensor

from vitfast import _C
from vitfast.ops._library import run_on_device


def merge(out: Tensor, text: Tensor | None, image: Tensor | None, mask: Tensor) -> None:
    run_on_device(out, _C.merge_by_bools, *_contiguous([text, image, mask]), out)


def merge_(texts: list[Tensor], images: list[Tensor | None], words: Tensor, offsets: list[int]) -> None:
    merged = [text.contiguous() for text in texts]
    run_on_device(words, _C.merge_by_words, merged, _contiguous(images), words, offsets)
    for text, result in zip(texts, merged, strict=True):
        if result is not text:
            text.copy_(result)
    torch.autograd.graph.increment_version(texts)


def merge_if_plain(texts: list[Any], images: list[Any], words: Tensor, shapes: Tensor) -> bool:
    """`merge_` for a whole model, checked in the extension. False, with nothing done, if one fails."""
    if merged := run_on_device(words, _C.merge_if_plain, texts, images, words, shapes):
        torch.autograd.graph.increment_version(texts)
    return merged


def prune_(
    cleared: Tensor, words: Tensor, grads: list[Tensor | None], counts: list[int], quotas: list[int]
) -> None:
    run_on_device(words, _C.prune_words, words, _contiguous(grads), counts, quotas, cleared)


def _contiguous(tensors: list[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
