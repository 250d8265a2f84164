"""The checks and conversions of inputs that the text models share."""

from typing import TypeVar

import torch
from torch import Tensor

Mask = TypeVar("Mask", Tensor, None, Tensor | None)


def check_text(ids: Tensor | None, embeds: Tensor | None) -> Tensor:
    """The one that is given."""
    name, tokens = ("input_ids", ids) if embeds is None else ("inputs_embeds", embeds)
    if tokens is None or (ids is not None and embeds is not None):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    if tokens.dim() != (2 if embeds is None else 3):
        raise ValueError(
            f"{name} must have a batch and a token dimension, but has shape {tuple(tokens.shape)}"
        )
    return tokens


def attention_mask_4d(mask: Mask, hidden: Tensor, earlier: int = 0) -> Mask:
    """A model's `attention_mask`: (B,keys) or (B,queries,keys), nonzero to attend, or 4-D and ready."""
    if mask is None or mask.dim() == 4:
        return mask
    batch, queries, keys = *hidden.shape[:2], earlier + hidden.shape[1]
    if mask.shape[1:] not in ((keys,), (1, keys), (queries, keys)) or mask.shape[0] not in (1, batch):
        raise ValueError(
            f"attention_mask must have shape ({batch}, {keys}) or ({batch}, {queries}, {keys}), "
            f"not {tuple(mask.shape)}"
        )
    return mask.bool()[:, None, None] if mask.dim() == 2 else mask.bool()[:, None]


def picked(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """`values[rows]`, which need not wait for the device since the encoder has counted the rows."""
    return values.flatten()[torch.nonzero_static(rows.flatten(), size=count).squeeze(1)]
