"""`generate`, with the original's arguments."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from vitfast.io import Range
from vitfast.oscar._config import BertConfig
from vitfast.oscar._decoding.constrained import constrained_search
from vitfast.oscar._decoding.search import Search, beam_search, independent_search
from vitfast.oscar._decoding.steps import Prompt, make_step

BEAMS = Range(1, 1024)  # or samples, for one image
LENGTH_PENALTY = Range(-16, 16.0)


class Generation:
    """Mixed into the captioning model."""

    config: BertConfig

    def generate(
        self,
        img_feats: Tensor,
        attention_mask: Tensor,
        masked_pos: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        head_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        max_length: int = 20,
        do_sample: bool = False,
        num_beams: int = 1,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        bos_token_id: int = 101,
        pad_token_id: int = 0,
        eos_token_ids: int | Sequence[int] = 102,
        mask_token_id: int = 103,
        length_penalty: float = 1.0,
        num_return_sequences: int = 1,
        num_keep_best: int = 1,
        is_decode: bool | None = None,
        add_od_labels: bool = False,
        od_labels_start_posid: int | None = 40,
        use_cbs: bool = False,
        fsm: Tensor | None = None,
        num_constraints: Tensor | None = None,
        min_constraints_to_satisfy: int = 2,
        use_hypo: bool = False,
        decoding_constraint_flag: object = None,
        bad_ending_ids: object = None,
    ) -> tuple[Tensor, Tensor]:
        """Captions for a batch whose text is `max_length` slots for the caption, then the tags.

        Args:
            img_feats, attention_mask, token_type_ids, position_ids, input_ids: as `BertImgModel`'s.
            max_length: the most tokens in a caption, with its first and last.
            do_sample, temperature, top_k, top_p: draw tokens at random, and from which distribution.
            num_beams: 1 is greedy search.
            repetition_penalty: above 1, makes a token that the caption has less likely.
            bos_token_id, pad_token_id, eos_token_ids, mask_token_id: the tokenizer's.
            length_penalty: a beam's score is divided by its length to this power.
            num_return_sequences: searches for each picture.
            num_keep_best: captions kept of each search.
            add_od_labels, od_labels_start_posid: whether tags follow the caption, and their first position.
            use_cbs, fsm, num_constraints, min_constraints_to_satisfy: constrained beam search, its state
                machines, each picture's number of constraints, and how many a caption must meet.
            masked_pos, head_mask, is_decode, use_hypo, decoding_constraint_flag, bad_ending_ids: as in the
                original, these have no effect.

        Returns:
            Ids (batch * num_return_sequences, num_keep_best, max_length), and their log-probabilities for
            each token. Those of greedy search and of sampling with one beam have gradients.
        """
        BEAMS.check("num_beams", num_beams)
        BEAMS.check("num_keep_best", num_keep_best)
        BEAMS.check("num_return_sequences", num_return_sequences)
        _at_least(2, max_length=max_length)
        _at_least(0, top_k=top_k, top_p=top_p)
        LENGTH_PENALTY.check("length_penalty", length_penalty if num_beams > 1 and not use_cbs else 1)
        if not repetition_penalty > 0 or (do_sample and not temperature > 0):
            raise ValueError("repetition_penalty and temperature must be above 0")
        if num_keep_best > 1 and (num_beams == 1 or use_cbs):
            raise ValueError("num_keep_best above 1 needs beam search, without constraints")
        stops = (eos_token_ids,) if isinstance(eos_token_ids, int) else tuple(eos_token_ids)
        specials = bos_token_id, pad_token_id, mask_token_id, *stops
        if not stops or not all(0 <= token < self.config.vocab_size for token in specials):
            raise ValueError(f"the bos, pad, mask and eos ids {specials} must all be in the vocabulary")
        if input_ids is None:
            input_ids = img_feats.new_zeros((len(img_feats), max_length), dtype=torch.long)
        _check_layout(input_ids, img_feats, attention_mask, max_length, add_od_labels)
        if position_ids is None:
            position_ids = self._positions(input_ids, max_length, od_labels_start_posid or 0)
        types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        tags, positions = input_ids[:, max_length:], position_ids.expand_as(input_ids)
        inputs = [tags, types.expand_as(input_ids), positions, img_feats, attention_mask.bool()]

        independent = num_beams == 1 and not use_cbs
        if do_sample and not independent and not use_cbs:  # each copy is a search of its own
            inputs = [x.repeat_interleave(num_return_sequences, dim=0) for x in inputs]
        machine = self._checked_machine(fsm, num_constraints, input_ids) if use_cbs else None
        with nullcontext() if independent and torch.is_grad_enabled() else _without_autograd(input_ids):
            search = Search(
                make_step(self, Prompt(max_length, mask_token_id, *inputs)),
                input_ids.new_full((len(inputs[0]), 1, 1), bos_token_id),
                *(max_length, pad_token_id, stops, do_sample, temperature, top_k, top_p, repetition_penalty),
            )
            if machine is not None:
                ids, scores = constrained_search(search, num_beams, *machine, min_constraints_to_satisfy)
            elif independent:
                ids, scores = (
                    x.flatten(0, 1)[:, None] for x in independent_search(search, num_return_sequences)
                )
            else:
                ids, scores = beam_search(search, num_beams, num_keep_best, length_penalty)
        copies = len(input_ids) * num_return_sequences // len(ids)
        return ids.repeat_interleave(copies, dim=0), scores.repeat_interleave(copies, dim=0)

    def _positions(self, input_ids: Tensor, slots: int, first_tag: int) -> Tensor:
        length = input_ids.shape[1]
        gap = max(0, first_tag - slots) if length > slots else 0
        if length + gap > (limit := self.config.max_position_embeddings):
            raise ValueError(f"the caption and tags need {length + gap} positions, but the model has {limit}")
        positions = torch.arange(length, device=input_ids.device)
        return positions + gap * (positions >= slots)

    def _checked_machine(
        self, fsm: Tensor | None, counts: Tensor | None, like: Tensor
    ) -> tuple[Tensor, Tensor]:
        images, vocabulary = len(like), self.config.vocab_size
        if fsm is None or fsm.dim() != 4 or fsm.shape != (images, fsm.shape[1], fsm.shape[1], vocabulary):
            raise ValueError(f"use_cbs needs an fsm of shape ({images}, states, states, {vocabulary})")
        if counts is None or (counts := torch.as_tensor(counts, device=like.device)).numel() != images:
            raise ValueError(f"use_cbs needs num_constraints, with a count for each of the {images} images")
        return fsm.to(like.device), counts.flatten()


def _without_autograd(like: Tensor) -> torch.no_grad | torch.inference_mode:
    """Inference mode makes a step's many small ops cheaper, but autocast may keep no cast weights in it."""
    return (
        torch.no_grad()
        if not like.is_meta and torch.is_autocast_enabled(like.device.type)
        else torch.inference_mode()
    )


def _at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if value is None or value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")


def _check_layout(ids: Tensor, regions: Tensor, mask: Tensor, slots: int, with_tags: bool) -> None:
    if regions.dim() != 3 or not len(regions):
        raise ValueError(f"img_feats must have shape (images, regions, width), not {tuple(regions.shape)}")
    images, count, _ = regions.shape
    if (
        ids.dim() != 2
        or len(ids) != images
        or ids.shape[1] < slots
        or (ids.shape[1] > slots and not with_tags)
    ):
        raise ValueError(
            f"input_ids has shape {tuple(ids.shape)}, but needs a row for each of {images} images, with "
            f"max_length = {slots} slots for the caption and, only with add_od_labels, tags after them"
        )
    if mask.shape != (shape := (images, ids.shape[1] + count, ids.shape[1] + count)):
        raise ValueError(f"attention_mask must have shape {shape}, not {tuple(mask.shape)}")
