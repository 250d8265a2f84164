"""What programs import from Oscar's scripts, and retrieval among images with no caption."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.oscar_files import SPLITS, caption, regions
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


def test_retrieval_ranks_images_that_have_no_caption(oscar):
    start = "--model start --from-scratch --out model --steps 1 --batch-size 4 --max-seq-length 8"
    Path("two.json").write_text(json.dumps({image: [caption(image)] for image in (500, 501)}))
    oscar(f"finetune retrieval {start} --train train_captions.pt --valid two.json --max-img-seq-length 3")
    assert json.loads(Path("model/metrics.json").read_text())["text_to_image_R@5"] == 1  # among its own two

    data = "--model model --data two.json --features val.feature.tsv"
    oscar(f"predict retrieval {data} --out ranked.json")
    ranked = json.loads(Path("ranked.json").read_text())
    assert [row["image_id"] for row in ranked["image_to_text"]] == list(map(str, SPLITS["val"]))
    hits = [row["image_id"] in [x["image_id"] for x in row["best"]] for row in ranked["text_to_image"]]
    assert [len(row["best"]) for row in ranked["text_to_image"]] == [10, 10]
    recalls = oscar(f"evaluate retrieval {data}")
    assert recalls["text_to_image_R@10"] == sum(hits) / 2 < 1
    assert recalls["image_to_text_R@5"] == 1

    Path("keys.txt").write_text("500\n510\n")
    oscar(f"predict retrieval {data} --image-keys keys.txt --out ranked.json")
    (row,) = json.loads(Path("ranked.json").read_text())["text_to_image"]
    assert {one["image_id"] for one in row["best"]} == {"500", "510"}
