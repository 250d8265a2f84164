"""Layouts, and what is drawn at random."""

import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.oscar_files import COLOURS, colour, regions, shape
from vitfast.oscar import BertTokenizer
from vitfast.oscar._inputs import Image, Inputs, Layout
from vitfast.oscar._setup import Setup
from vitfast.oscar._tasks.pretraining import Triples
from vitfast.oscar._tasks.retrieval import Pairs
from vitfast.oscar._tasks.split import Options


@pytest.fixture(scope="module")
def tokenizer(world):
    return BertTokenizer.from_pretrained(world / "start")


def tagged(count):
    return Image(torch.ones(2, 3), ["cube"] * count)


@given(st.integers(0, 12), st.integers(0, 12), st.integers(3, 14))
def test_truncation_drops_the_last_piece_of_the_longer_side(tokenizer, words, tags, length):
    example = Inputs(tokenizer, Layout(length, 3)).question("red " * words, tagged(tags))
    room = length - (3 if tags else 2)
    while words + tags > room:
        words, tags = (words - 1, tags) if words > tags else (words, tags - 1)
    first, second = ["[CLS]", *["red"] * words, "[SEP]"], ["cube"] * tags + ["[SEP]"] * (tags > 0)
    padding = length - len(first + second)
    assert tokenizer.convert_ids_to_tokens(example["input_ids"]) == first + second + ["[PAD]"] * padding
    assert example["token_type_ids"].tolist() == [0] * len(first) + [1] * len(second) + [0] * padding
    assert example["attention_mask"].tolist() == [1] * (length - padding) + [0] * padding + [1, 1, 0]


def test_a_long_retrieval_caption_leaves_no_room_for_tags(tokenizer):
    example = Inputs(tokenizer, Layout(5, 2)).match("red " * 9, tagged(4))
    assert tokenizer.decode(example["input_ids"]) == "[CLS] red red red [SEP]"


def test_caption_layout(tokenizer):
    example = Inputs(tokenizer, Layout(7, 3, max_seq_a_length=4)).masked_caption("red", tagged(1))
    rows = ["".join(map(str, row)) for row in example["attention_mask"].int().tolist()]
    context, none = "0000110110", "0" * 10
    assert rows == [
        "1000110110",
        "1100110110",
        "1110110110",
        none,
        context,
        context,
        none,
        context,
        context,
        none,
    ]


def test_caption_masking(tokenizer):
    random.seed(0)
    inputs = Inputs(tokenizer, Layout(40, 3, max_seq_a_length=30))
    for words, count in [(0, 1), (7, 1), (8, 2), (28, 3)]:
        examples = [inputs.masked_caption("red " * words, tagged(3)) for _ in range(100)]
        marked = torch.stack([example["masked_pos"] for example in examples])
        assert marked.sum(dim=1).tolist() == [count] * 100
        assert marked.any(dim=0).nonzero().flatten().tolist() == list(range(1, words + 2))
        plain = torch.tensor(inputs.first_segment("red " * words, 30))
        for example in examples:
            expected = plain[example["masked_pos"][: len(plain)] == 1].tolist()
            assert example["masked_ids"].tolist() == expected + [0] * (3 - count)


def test_pretraining_masks_15_percent_of_text_and_tags(tokenizer):
    random.seed(0)
    inputs = Inputs(tokenizer, Layout(45, 3))
    plain = inputs.question("red " * 20, tagged(20))["input_ids"]
    examples = [inputs.masked_pair("red " * 20, tagged(20)) for _ in range(500)]
    ids, labels = (torch.stack([x[name] for x in examples]) for name in ("input_ids", "masked_lm_labels"))
    chosen, plain = labels[:, :45] != -1, plain.expand_as(ids)
    assert (labels != -1).any(dim=0).nonzero().flatten().tolist() == [*range(1, 21), *range(22, 42)]
    assert torch.equal(torch.where(chosen, labels[:, :45], ids), plain)
    assert chosen.sum() / 20_000 == pytest.approx(0.15, abs=0.01)
    assert (ids[chosen] == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (ids[chosen] == plain[chosen]).float().mean() == pytest.approx(0.1, abs=0.02)


def split(kind, path, tokenizer, **layout):
    setup = Setup("any", Layout(8, 3, **layout))
    return kind(path, "train", setup, Inputs(tokenizer, setup.layout), Options())


@pytest.mark.parametrize(
    ("share", "expected"), [(0.25, [0.5, 0.25, 0.25]), (0, [0.5, 0.5]), (0.5, [0.5, 0.5])]
)
def test_half_the_triples_match_and_the_rest_have_other_tags_or_other_text(files, tokenizer, share, expected):
    random.seed(0)
    images = 100, 105, 110, 115  # all their colours and shapes differ
    (files / "val_corpus.tsv").write_text("".join(f"coco_{i}\tcoco_{i}\t{colour(i)}\n" for i in images))
    (files / "val_corpus.lineidx").unlink()
    triples, seen = split(Triples, files / "val_corpus.yaml", tokenizer, texta_false_prob=share), Counter()
    for _ in range(1200):
        example = triples[0]
        labels = example["masked_lm_labels"][:8]
        _, text, _, tags, *_ = tokenizer.convert_ids_to_tokens(
            labels.where(labels >= 0, example["input_ids"])
        )
        label = example["next_sentence_label"].item()
        other_text = label == len(expected) - 1 and share > 0
        assert (text != colour(100), tags != shape(100)) == (other_text, label > 0 and not other_text)
        assert torch.equal(example["img_feats"][:2], regions(100))
        seen.update([label, text])
    assert [seen[label] / 1200 for label in range(len(expected))] == pytest.approx(expected, abs=0.04)
    assert [seen[other] / 1200 for other in COLOURS[1:]] == pytest.approx([share / 3] * 3, abs=0.03)


def test_a_retrieval_negative_swaps_the_caption_or_the_image(files, tokenizer):
    random.seed(0)
    torch.save({100: ["red"], 101: ["green"]}, files / "two.pt")
    pairs, swaps = split(Pairs, files / "two.pt", tokenizer), Counter()
    for _ in range(300):
        wrong, right = pairs[0]
        assert (wrong["labels"], right["labels"]) == (0, 1)
        swaps[tuple(torch.equal(wrong[name], right[name]) for name in ("input_ids", "img_feats"))] += 1
    assert swaps == pytest.approx({(True, False): 150, (False, True): 150}, abs=25)
