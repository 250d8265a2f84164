"""The classes against values recorded from the original."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.golden import golden
from vitfast import oscar

CASES = [
    "base",
    "base_legacy_keys",
    "pretraining",
    "vqa",
    "gqa",
    "retrieval",
    "classification_kl",
    "classification_regression",
    "nlvr2",
    "oscar_multiple_choice",
    "captioning_train",
    "captioning_generate",
]


def resolve(names, tensors):
    return [resolve(name, tensors) for name in names] if isinstance(names, list) else tensors.get(names)


def assert_matches(found, expected, valid=None):
    if isinstance(expected, list):
        assert isinstance(found, tuple)
        for pair in zip(found, expected, strict=True):
            assert_matches(*pair, valid)
        return
    assert found.shape == expected.shape
    if valid is not None and expected.dim() == 3:
        found, expected = found[valid], expected[valid]
    tolerance = 1e-4 * max(expected.abs().max().item(), 1e-3) if expected.is_floating_point() else 0
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_calls(case):
    for call in json.loads((golden(case) / "case.json").read_text())["calls"]:
        print(call["name"])
        check_call(golden(case), call)


def check_call(folder, call):
    tensors, config = load_file(folder / "io.safetensors"), oscar.BertConfig.from_pretrained(folder)
    vars(config).update(call["config"])
    model_class = getattr(oscar, json.loads((folder / "case.json").read_text())["class"])
    model, report = model_class.from_pretrained(folder, config=config, output_loading_info=True)
    assert not report["missing_keys"]
    inputs = {name: resolve(keys, tensors) for name, keys in call["tensors"].items()}
    for _ in range(call.get("repeat", 1)):
        outputs = model(**inputs, **call["kwargs"])
    assert_matches(outputs, resolve(call["outputs"], tensors), tensors.get(call.get("valid_rows")))

    if "captions" in call:
        tokenizer = oscar.BertTokenizer.from_pretrained(folder)
        texts = [[tokenizer.decode(ids, skip_special_tokens=True) for ids in image] for image in outputs[0]]
        assert texts == call["captions"]
    if "grads" in call:
        loss = outputs[0]
        if "cotangents" in call:
            pairs = zip(outputs, resolve(call["cotangents"], tensors), strict=True)
            loss = sum((output * weight).sum() for output, weight in pairs if weight is not None)
        assert loss.item() == pytest.approx(call["loss"], rel=1e-4)
        loss.backward()
        for name, key in call["grads"].items():
            assert_matches(model.get_parameter(name).grad, tensors[key])


@pytest.mark.parametrize("case", [case for case in CASES if case != "base_legacy_keys"])
def test_saved_files_are_the_originals(case, tmp_path):
    folder = golden(case)
    model_class = getattr(oscar, json.loads((folder / "case.json").read_text())["class"])
    model_class.from_pretrained(folder).save_pretrained(tmp_path, safe_serialization=False)
    oscar.BertTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    found, expected = (torch.load(place / "pytorch_model.bin") for place in (tmp_path, folder))
    assert list(found) == list(expected)
    torch.testing.assert_close(found, dict(expected), atol=0, rtol=0)
    assert (tmp_path / "vocab.txt").read_text() == (folder / "vocab.txt").read_text()
    for name in ("config.json", "added_tokens.json", "special_tokens_map.json"):
        assert json.loads((tmp_path / name).read_text()) == json.loads((folder / name).read_text())
