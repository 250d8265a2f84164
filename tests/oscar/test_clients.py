"""What programs import from Oscar's scripts, and retrieval among images with no caption."""

import pytest
import torch

from tests.support.oscar_files import regions
from vitfast.oscar import BertTokenizer, CaptionTensorizer, _truncate_seq_pair


@pytest.fixture
def tokenizer(world):
    return BertTokenizer.from_pretrained(world / "start")


def test_a_caption_to_decode(tokenizer):
    tensorizer = CaptionTensorizer(tokenizer, 2, 8, 4, is_train=False)
    ids, mask, segments, features, masked = tensorizer.tensorize_example("", regions(3), text_b="red cube")
    assert " ".join(tokenizer.convert_ids_to_tokens(ids)) == "[CLS] [MASK] [MASK] [SEP] red cube [SEP] [PAD]"
    assert segments.tolist() == [0, 0, 0, 0, 1, 1, 1, 0]
    assert (mask.dtype, masked.tolist()) == (torch.int64, [1] * 8)
    assert mask[1].tolist() == [1, 1, 0, 0, 1, 1, 1, 0, 1, 0]
    assert mask[8].tolist() == [0, 0, 0, 0, 1, 1, 1, 0, 1, 0]
    assert torch.equal(features, torch.cat([regions(3), torch.zeros(1, 14)]))


def test_a_caption_to_train_on(tokenizer):
    tensorizer = CaptionTensorizer(tokenizer, 2, 10, 6, mask_prob=1.0, max_masked_tokens=5)
    *_, masked, targets = tensorizer.tensorize_example("a red cube", regions(3))
    assert masked.tolist() == [0, 1, 1, 1, 1, 0, 0, 0, 0, 0]
    assert tokenizer.convert_ids_to_tokens(targets) == ["a", "red", "cube", "[SEP]", "[PAD]"]


def test_a_pair_is_cut_from_its_longer_side():
    _truncate_seq_pair(first := list("abcde"), second := list("xyz"), 5)
    assert (first, second) == (list("abc"), list("xy"))


def test_what_is_no_token_is_unknown(tokenizer):
    assert tokenizer.convert_tokens_to_ids([0, "red", "[SEP]"]) == [1, 5, 3]
