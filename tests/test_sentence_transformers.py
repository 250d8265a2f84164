"""Wrappers that cannot pass `skip_padding` to a call get it from `fuse`."""

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

import vitfast
from tests.support.twins import assert_close

pytestmark = pytest.mark.hub

TEXTS = ["A cat.", "A cat sleeps on a mat.", "The ferry leaves at noon, unless the wind rises before then."]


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
    rows, native = [], vitfast.ops.NativeEncoder.__call__
    monkeypatch.setattr(
        vitfast.ops.NativeEncoder, "__call__", lambda *args: rows.append(len(args[1])) or native(*args)
    )
    assert_close(answer(inputs, convert_to_tensor=True), expected)
    assert rows == [sum(map(len, model.tokenizer(inputs).input_ids))]
