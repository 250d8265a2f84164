"""Merging and pruning in plain PyTorch. A gradient that is None counts as zeros."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitfast.ops._gradient_mask.bits import WORD_BITS, pack, unpack, words_for

NON_FINITE = -1


def merge(text: Tensor | None, image: Tensor | None, mask: Tensor) -> Tensor:
    return torch.where(mask, 0 if text is None else text, 0 if image is None else image)


def merge_(
    texts: Sequence[Tensor], images: Sequence[Tensor | None], words: Tensor, offsets: Sequence[int]
) -> None:
    for text, image, offset in zip(texts, images, offsets, strict=True):
        text.copy_(merge(text, image, unpack(words, offset, text.numel()).view(text.shape)))


def prune_(
    words: Tensor, grads: Sequence[Tensor | None], counts: Sequence[int], quotas: Sequence[int]
) -> Tensor:
    """How many bits were cleared, or NON_FINITE. There is one quota for all tensors, or one for each."""
    # Positions are those of the packed bits. The padding is never set, so it is never ranked.
    spans = [WORD_BITS * words_for(count) for count in counts]
    mask = unpack(words, 0, sum(spans))
    wide = any(grad is not None and grad.dtype == torch.float64 for grad in grads)
    sizes = torch.zeros_like(mask, dtype=torch.float64 if wide else torch.float32)
    for size, grad in zip(sizes.split(spans), grads, strict=True):
        if grad is not None:
            size[: grad.numel()] = grad.abs().flatten()
    if not sizes[mask].isfinite().all():
        return torch.tensor(NON_FINITE)

    before = mask.sum()
    groups = spans if len(quotas) > 1 else [len(mask)]
    for size, is_set, quota in zip(sizes.split(groups), mask.split(groups), quotas, strict=True):
        candidates = is_set.nonzero()[:, 0]
        is_set[candidates[size[candidates].argsort(stable=True)[:quota]]] = False
    words.copy_(pack(mask))
    return before - mask.sum()
