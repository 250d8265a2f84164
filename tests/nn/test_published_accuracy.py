"""A small form of benchmarks/test_precision.py."""

import pytest
import torch
import transformers
from torch.nn import functional as F

import vitfast

TEXTS = [
    "Rain.",
    "The ferry leaves at noon, unless the wind rises before then.",
    "How do I reset the password of an account that I have not used since 2019?",
    "Whisk the eggs with the sugar until pale, fold in the flour, and bake for 25 minutes at 180 degrees.",
    "The committee noted that revenue fell by 4.2%, and put off its decision on the new plant until March.",
    "def add(a, b): return a + b",
]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
@torch.no_grad()
def test_embeddings_keep_their_direction_in_any_batch(name):
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )

    def embed(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)

    expected = embed(TEXTS)
    for precision in ("bfloat16", "int8"):
        vitfast.freeze(model, precision=precision)
        cosines = F.cosine_similarity(found := embed(TEXTS), expected)
        assert cosines.mean() >= 0.998
        assert cosines.min() >= 0.99
        torch.testing.assert_close(torch.cat([embed([text]) for text in TEXTS]), found, atol=1e-4, rtol=1e-5)
