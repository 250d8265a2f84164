"""What programs import from Oscar's scripts, to make a model's inputs."""

from collections.abc import MutableSequence

from torch import Tensor

from vitfast.io import SHARE, TOKENS
from vitfast.oscar._inputs import Image, Inputs, Layout
from vitfast.oscar._tokenizer import BertTokenizer

_FIELDS = "input_ids", "attention_mask", "token_type_ids", "img_feats", "masked_pos", "masked_ids"


class CaptionTensorizer:
    """One example for `BertForImageCaptioning`, as run_captioning.py makes it.

    Args:
        tokenizer: a `BertTokenizer`.
        max_img_seq_length: the regions, after cutting or padding.
        max_seq_length: the tokens of the caption and the tags together.
        max_seq_a_length: those of the caption.
        mask_prob, max_masked_tokens: the share of a caption that training predicts, and the most tokens.
        is_train: without it, the caption is ignored, and its place is filled with [MASK].
    """

    def __init__(
        self,
        tokenizer: BertTokenizer,
        max_img_seq_length: int = 50,
        max_seq_length: int = 70,
        max_seq_a_length: int = 40,
        mask_prob: float = 0.15,
        max_masked_tokens: int = 3,
        is_train: bool = True,
    ) -> None:
        has_tags = max_seq_length > max_seq_a_length
        layout = Layout(max_seq_length, max_img_seq_length, max_seq_a_length, max_seq_a_length, has_tags)
        self.tokenizer, self.is_train, self._inputs = tokenizer, is_train, Inputs(tokenizer, layout)
        self.mask_prob = SHARE.check("mask_prob", mask_prob)
        self.max_masked_tokens = TOKENS.check("max_masked_tokens", max_masked_tokens)

    def tensorize_example(
        self, text_a: str, img_feat: Tensor, text_b: str | None = None
    ) -> tuple[Tensor, ...]:
        """`input_ids`, `attention_mask`, `segment_ids`, `img_feat`, `masked_pos` and, in training,
        `masked_ids`.

        Args:
            text_a: the caption.
            img_feat: (regions, width).
            text_b: the tags, with spaces between them.
        """
        image = Image(img_feat, [text_b or ""])
        if self.is_train:
            example = self._inputs.masked_caption(text_a, image, self.mask_prob, self.max_masked_tokens)
        else:
            example = self._inputs.caption_prompt(image)
        example["attention_mask"] = example["attention_mask"].long()
        example["masked_pos"] = example["masked_pos"].int()
        return tuple(example[name] for name in _FIELDS if name in example)


def _truncate_seq_pair(
    tokens_a: MutableSequence[str], tokens_b: MutableSequence[str], max_length: int
) -> None:
    """Shorten two lists in place, from the end of the longer one, or of the second on a tie.

    Args:
        tokens_a, tokens_b: the lists.
        max_length: the most tokens that they may hold together.
    """
    while len(tokens_a) + len(tokens_b) > max_length:
        (tokens_a if len(tokens_a) > len(tokens_b) else tokens_b).pop()
