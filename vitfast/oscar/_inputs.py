"""From text, tags and region features to one example's tensors, in the original's layouts. No files here.

pair:     [CLS] text [SEP] tags [SEP] pad... | regions pad...
caption:  [CLS] caption [SEP] pad... | tags [SEP] pad... | regions pad...
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.io import TOKENS, Range, limits_of
from vitfast.oscar._coco_names import is_coco_name
from vitfast.oscar._losses import IGNORED
from vitfast.oscar._tokenizer import BertTokenizer

Example = dict[str, Tensor]

MASK_TYPES = ("CLR", "CL", "CR", "LR")  # which of Caption, Labels and Regions see each other
POLLUTED_SHARE = 0.5  # of the triples in pre-training
_MASKED_SHARE, _MOST_MASKED_IN_CAPTION = 0.15, 3


class Image(NamedTuple):
    """What the detector found in a picture."""

    features: Tensor  # (regions, width)
    names: Sequence[str] = ()  # the tags, in order and with repeats
    scores: Sequence[float] = ()  # their confidences; only constrained search reads them


@dataclass(frozen=True)
class Layout:
    """Lengths and switches, under the names of the original's flags."""

    max_seq_length: Annotated[int, Range(3, TOKENS.most)]  # text and tags, with their [CLS] and [SEP]s
    max_img_seq_length: Annotated[int, Range(0, 4096)]
    max_seq_a_length: Annotated[int, Range(0, TOKENS.most)] = 0  # a caption's part of the text in training
    max_gen_length: Annotated[int, Range(2, 4096)] = 20
    use_tags: bool = True
    use_pair: bool = True  # NLVR2: a sequence for each image
    att_mask_type: str = "CLR"
    coco_tags: bool = False  # keep only the tags that are among COCO's names
    texta_false_prob: Annotated[float, Range(0, POLLUTED_SHARE)] = 0.25
    textb_sample_mode: Annotated[int, Range(0, 2)] = 1

    def __post_init__(self) -> None:
        for name, allowed in limits_of(Layout).items():
            allowed.check(name, getattr(self, name))
        if self.max_seq_a_length and not 2 < self.max_seq_a_length <= self.max_seq_length - self.use_tags:
            raise ValueError(
                f"max_seq_a_length is {self.max_seq_a_length}, but must be above 2 and leave room for the "
                f"tags in a max_seq_length of {self.max_seq_length}"
            )
        if self.att_mask_type not in MASK_TYPES:
            raise ValueError(f"att_mask_type must be one of {MASK_TYPES}, not {self.att_mask_type!r}")


class Inputs:
    """Each method gives one example, as keyword arguments of the model, without the batch dimension."""

    def __init__(self, tokenizer: BertTokenizer, layout: Layout) -> None:
        self.tokenizer, self.layout = tokenizer, layout

    def question(self, text: str, image: Image, regions: int | None = None) -> Example:
        """VQA, GQA and NLVR2: the longer of text and tags is cut."""
        return self._pair(*self._balanced(self.tokenizer.encode(text), image), image.features, regions)

    def statement(self, text: str, images: Sequence[Image]) -> Example:
        """NLVR2: a sequence for each image, or one with the regions of all."""
        if self.layout.use_pair:
            pieces, examples = self.tokenizer.encode(text), []
            for image in images:
                first, second = self._balanced(pieces, image)
                pieces = first[1:-1]  # as in the original, what one image's tags cut off stays cut
                examples.append(self._pair(first, second, image.features))
            return {name: torch.stack([example[name] for example in examples]) for name in examples[0]}
        features, names = torch.cat([x.features for x in images]), [name for x in images for name in x.names]
        return self.question(text, Image(features, names), len(images) * self.layout.max_img_seq_length)

    def match(self, text: str, image: Image) -> Example:
        """Retrieval: the tags get the room that the caption leaves."""
        first = self.first_segment(text, self.layout.max_seq_length)
        second = self.second_segment(self.tag_ids(image.names), self.layout.max_seq_length - len(first))
        example = self._pair(first, second, image.features)
        if self.layout.att_mask_type != "CLR":
            real, rest = example["attention_mask"], self.layout.max_seq_length - len(first)
            blocks = self.segment_mask(len(first), rest, self.layout.max_img_seq_length)
            example["attention_mask"] = blocks & real & real[:, None]
        return example

    def masked_pair(self, text: str, image: Image) -> Example:
        """Pre-training: each piece of the text and the tags is to be predicted with a chance of 15%."""
        first, second = self._balanced(self.tokenizer.encode(text), image)
        example = self._pair(first, second, image.features)
        pieces = [*range(1, len(first) - 1), *range(len(first), len(first) + len(second) - 1)]
        chosen = [position for position in pieces if random.random() < _MASKED_SHARE]
        labels = torch.full(example["attention_mask"].shape, IGNORED)
        labels[chosen] = self._hide(example["input_ids"], chosen)
        return {**example, "masked_lm_labels": labels}

    def masked_caption(
        self, text: str, image: Image, share: float = _MASKED_SHARE, most: int = _MOST_MASKED_IN_CAPTION
    ) -> Example:
        """Caption training: one to `most` tokens after [CLS] are to be predicted."""
        first = self.first_segment(text, self.layout.max_seq_a_length)
        example = self._caption(first, self.layout.max_seq_a_length, image)
        count = min(max(round(share * len(first)), 1), most, len(first) - 1)
        chosen = sorted(random.sample(range(1, len(first)), count))
        marked = torch.zeros_like(example["input_ids"])
        targets = self._hide(example["input_ids"], chosen)
        marked[chosen] = (targets != 0).long()  # the model takes an id of 0 for padding
        return {
            **example,
            "masked_pos": marked,
            "masked_ids": F.pad(targets, (0, most - count)),
        }

    def caption_prompt(self, image: Image) -> Example:
        """For `generate`."""
        slots = self.layout.max_gen_length
        example = self._caption(self._enclosed([self.tokenizer.mask_token_id] * (slots - 2)), slots, image)
        return {**example, "masked_pos": torch.ones_like(example["input_ids"])}

    def tag_ids(self, names: Sequence[str]) -> list[int]:
        kept = filter(is_coco_name, names) if self.layout.coco_tags else names
        return self.tokenizer.encode(" ".join(kept)) if self.layout.use_tags else []

    def room_beside(self, tags: list[int]) -> int:
        """The most pieces that a question keeps."""
        length = self.layout.max_seq_length
        return max((length - 2) // 2, length - 3 - len(tags)) if tags else length - 2

    def first_segment(self, text: str, room: int) -> list[int]:
        return self._enclosed(self.tokenizer.encode(text)[: room - 2])

    def second_segment(self, tags: list[int], room: int) -> list[int]:
        return [*tags[: room - 1], self.tokenizer.sep_token_id] if tags and room > 0 else []

    def segment_mask(self, *sizes: int) -> Tensor:
        """(S,S) for caption, tags and regions: each sees itself, and those of `att_mask_type` each other."""
        named = self.layout.att_mask_type
        sees = torch.tensor([[a == b or (a in named and b in named) for b in "CLR"] for a in "CLR"])
        segments = torch.arange(3).repeat_interleave(torch.tensor(sizes))
        return sees[segments[:, None], segments]

    def _balanced(self, pieces: list[int], image: Image) -> tuple[list[int], list[int]]:
        """Both segments, as if the longer lost its last piece, the tags on a tie, until they fit."""
        length, tags = self.layout.max_seq_length, self.tag_ids(image.names)
        first = self._enclosed(pieces[: self.room_beside(tags)])
        return first, self.second_segment(tags[: length - 1 - len(first)], length - len(first))

    def _enclosed(self, pieces: list[int]) -> list[int]:
        return [self.tokenizer.cls_token_id, *pieces, self.tokenizer.sep_token_id]

    def _pair(
        self, first: list[int], second: list[int], features: Tensor, regions: int | None = None
    ) -> Example:
        return self._padded(first, len(first), second, self.layout.max_seq_length, features, regions)

    def _caption(self, first: list[int], slots: int, image: Image) -> Example:
        room = self.layout.max_seq_length - self.layout.max_seq_a_length
        second = self.second_segment(self.tag_ids(image.names), room)
        example = self._padded(first, slots, second, slots + room, image.features)
        real = example["attention_mask"]
        mask = real & real[:, None]
        mask[:slots, :slots].tril_()
        mask[slots:, :slots] = False
        return {**example, "attention_mask": mask}

    def _padded(
        self,
        first: list[int],
        slots: int,
        second: list[int],
        length: int,
        features: Tensor,
        regions: int | None = None,
    ) -> Example:
        regions = regions or self.layout.max_img_seq_length
        features, pad = features[:regions].float(), [self.tokenizer.pad_token_id]
        gap, tail = slots - len(first), length - slots - len(second)
        text = [True] * len(first) + [False] * gap + [True] * len(second) + [False] * tail
        return {
            "input_ids": torch.tensor(first + pad * gap + second + pad * tail),
            "token_type_ids": torch.tensor([0] * slots + [1] * len(second) + [0] * tail),
            "attention_mask": torch.tensor(text + [index < len(features) for index in range(regions)]),
            "img_feats": F.pad(features, (0, 0, 0, regions - len(features))),
        }

    def _hide(self, ids: Tensor, positions: list[int]) -> Tensor:
        """80% become [MASK], 10% a random token, and 10% stay. Returns what they were."""
        originals = ids[positions]
        for position in positions:
            if (dice := random.random()) < 0.8:
                ids[position] = self.tokenizer.mask_token_id
            elif dice < 0.9:
                ids[position] = random.randrange(self.tokenizer.vocab_size)
        return originals
