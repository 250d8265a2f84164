"""One decoding step: the logits at a [MASK] that follows each beam's prefix.

A step takes `prefixes` (images, beams, length), each of which extends beam `parents` (images, beams) of the
step before, and gives (images, beams, vocabulary). The number of beams may change from step to step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.nn import Encoder, KeyValueCache, encode, encoder_of, is_hooked
from vitfast.ops import announce_fallback, may_read_values

Step = Callable[[Tensor, Tensor], Tensor]


class Prompt(NamedTuple):
    """A batch in the captioning layout: `slots` positions for the caption, then tags, then regions."""

    slots: int
    mask_token: int
    tags: Tensor  # (B,tags)
    types: Tensor  # (B,slots + tags)
    positions: Tensor  # (B,slots + tags)
    regions: Tensor  # (B,R,D)
    mask: Tensor  # boolean (B,S,S)


def make_step(model: Any, prompt: Prompt) -> Step:
    slots, mask, bert = prompt.slots, prompt.mask, model.bert
    encoder = encoder_of(bert.encoder)
    needed = mask[:, :, slots:].any(dim=1)
    looks_ahead, longest = 0, needed.shape[1]
    if may_read_values(mask):
        ahead = mask[:, slots:, :slots].any() | mask[:, :slots, :slots].triu(1).any()
        looks_ahead, longest = torch.stack([ahead, needed.sum(dim=1).max()]).tolist()
    if looks_ahead:
        reason = "attention_mask lets a token see later parts of the caption"
    elif is_hooked(bert) or is_hooked(bert.encoder) or not encoder.is_tokenwise:
        reason = "the encoder or one of its layers is hooked or replaced"
    else:
        return CachedStep(model, encoder, prompt, (~needed).argsort(dim=1, stable=True)[:, :longest])
    announce_fallback(f"captions are decoded without a cache: {reason}")
    return lambda prefixes, parents: _encode_again(model, prompt, prefixes)


class CachedStep:
    """All the beams of an image are one attention problem, over one list of keys:

        tags and regions | step 0's tokens | step 1's tokens | ... | this step's tokens | this step's [MASK]s

    Keys are only ever appended. A beam sees its ancestors through the mask, so choosing beams moves rows of
    booleans and no keys, and the tags and regions are stored once. A step never waits for the device.
    """

    def __init__(self, model: Any, encoder: Encoder, prompt: Prompt, kept: Tensor) -> None:
        """`kept` (B,C) picks the tags and regions, of which the padding has been moved to the end and cut."""
        self._model, self._encoder, self._prompt = model, encoder, prompt
        slots, bert = prompt.slots, model.bert
        self._cache = KeyValueCache(len(encoder.layers))
        self._columns = kept + slots  # each stored key's column of the given mask
        self._visible = torch.ones_like(kept, dtype=torch.bool)[:, None]  # (B,beams,stored keys)

        context = bert.embed_regions(prompt.regions)
        if prompt.tags.shape[1]:
            tags = bert.embeddings(prompt.tags, prompt.types[:, slots:], prompt.positions[:, slots:])
            context = torch.cat([tags, context], dim=1)
        if kept.shape[1]:
            self._prefill(context.take_along_dim(kept[..., None], dim=1))

    def __call__(self, prefixes: Tensor, parents: Tensor) -> Tensor:
        prompt, (images, beams, length) = self._prompt, prefixes.shape
        pair = slice(length - 1, length + 1)  # the positions of the last token and of [MASK]
        last = prefixes[:, :, -1]
        ids = torch.stack([last, torch.full_like(last, prompt.mask_token)], dim=1)
        types, positions = (x[:, pair, None].expand_as(ids) for x in (prompt.types, prompt.positions))
        hidden = self._model.bert.embeddings(ids.flatten(1), types.flatten(1), positions.flatten(1))

        own = torch.eye(beams, dtype=torch.bool, device=last.device).expand(images, -1, -1)
        inherited = self._visible.take_along_dim(parents[..., None], dim=1)
        related = torch.cat([inherited, own, own], dim=2)
        columns = F.pad(F.pad(self._columns, (0, beams), value=length - 1), (0, beams), value=length)
        allowed = prompt.mask[:, pair].take_along_dim(columns[:, None], dim=2)
        mask = (allowed[:, :, None] & related[:, None]).flatten(1, 2)[:, None]
        hidden = encode(self._encoder, hidden, mask, cache=self._cache).hidden

        self._cache.stored += beams  # the [MASK]s' keys are dropped
        self._visible, self._columns = related[:, :, : self._cache.stored], columns[:, : self._cache.stored]
        return self._model.cls(hidden[:, beams:])

    def _prefill(self, context: Tensor) -> None:
        columns = self._columns
        mask = self._prompt.mask.take_along_dim(columns[:, :, None], 1).take_along_dim(columns[:, None], 2)
        # Nothing reads what the last layer makes of the context, only its keys and values.
        encode(self._encoder, context, mask[:, None], rows="first", cache=self._cache)
        self._cache.stored = context.shape[1]


def _encode_again(model: Any, prompt: Prompt, prefixes: Tensor) -> Tensor:
    images, beams, length = prefixes.shape
    every = torch.arange(prompt.mask.shape[1], device=prefixes.device)
    kept = torch.cat([every[: length + 1], every[prompt.slots :]])
    text = kept[: length + 1 + prompt.tags.shape[1]]
    shared = prompt.tags, prompt.types[:, text], prompt.mask[:, kept][:, :, kept], prompt.positions[:, text]
    tags, types, mask, positions, regions = (x.repeat_interleave(beams, 0) for x in (*shared, prompt.regions))
    ids = torch.cat([F.pad(prefixes.flatten(0, 1), (0, 1), value=prompt.mask_token), tags], dim=1)
    hidden = model.bert(ids, types, mask, positions, img_feats=regions)[0]
    return model.cls(hidden[:, length]).unflatten(0, (images, beams))
