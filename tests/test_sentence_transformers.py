"""Wrappers that cannot pass `skip_padding` to a call get it from `fuse`."""

import copy

import pytest
import sentence_transformers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import CNN

import vitfast
from tests.support.families import build
from tests.support.twins import assert_close

TEXTS = ["A cat.", "A cat sleeps on a mat.", "The ferry leaves at noon, unless the wind rises before then."]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("kind", "name", "method", "inputs"),
    [
        (SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2", "encode", TEXTS),
        (CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2", "predict", [("Who sleeps?", t) for t in TEXTS]),
    ],
    ids=["SentenceTransformer", "CrossEncoder"],
)
def test_same_answers_with_no_work_on_padding(kind, name, method, inputs, monkeypatch):
    model = kind(name, device="cpu")
    answer = getattr(model, method)
    expected = answer(inputs, convert_to_tensor=True)
    vitfast.fuse(model, skip_padding=True)
    assert_close(answer(inputs, convert_to_tensor=True), expected)

    vitfast.freeze(model)
    rows, native = [], vitfast.ops.NativeProgram.__call__

    def note_rows(program, batch, dtype):
        rows.append(len(batch.inputs["input_ids"]))
        return native(program, batch, dtype)

    monkeypatch.setattr(vitfast.ops.NativeProgram, "__call__", note_rows)
    assert_close(answer(inputs, convert_to_tensor=True), expected)
    assert rows == [sum(map(len, model.tokenizer(inputs).input_ids))]


@pytest.fixture
def folder(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "the", "ferry", "wind"]
    build("bert").save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    return str(tmp_path)


def test_padding_stays_for_query_expansion(folder):
    original = sentence_transformers.MultiVectorEncoder(folder, device="cpu")
    with pytest.warns(vitfast.FallbackWarning, match="padding is left in.*expansion"):
        ours = vitfast.freeze(copy.deepcopy(original), skip_padding=True)
    for model in (ours, original):
        model[0].query_expansion = {"strategy": "fixed", "attend": False, "length": 12}
    for found, expected in zip(ours.encode_query(TEXTS[:2]), original.encode_query(TEXTS[:2]), strict=True):
        assert len(expected) == 12
        assert_close(torch.as_tensor(found), torch.as_tensor(expected))


def test_padding_stays_for_a_module_that_mixes_neighbours(folder):
    transformer, pooling = SentenceTransformer(folder, device="cpu")
    original = SentenceTransformer(modules=[transformer, CNN(32, 32, [3]), pooling], device="cpu")
    with pytest.warns(vitfast.FallbackWarning, match="padding is left in.*CNN"):
        ours = vitfast.freeze(copy.deepcopy(original), skip_padding=True)
    assert_close(*(model.encode(TEXTS, convert_to_tensor=True) for model in (ours, original)))
