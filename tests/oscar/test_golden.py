"""The classes against values recorded from the original."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.golden import golden
from vitfast import oscar
from vitfast.oscar._data.captions import read_word_table
from vitfast.oscar._decoding.machine import MachineBuilder
from vitfast.oscar._inputs import Inputs, Layout
from vitfast.oscar._setup import ANSWER_FILES, Setup, read_answers
from vitfast.oscar._tasks.commands import _KINDS
from vitfast.oscar._tasks.split import Options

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


def test_state_machines():
    folder = golden("captioning_generate")
    tensors, tokenizer = load_file(folder / "io.safetensors"), oscar.BertTokenizer.from_pretrained(folder)
    tables = (
        read_word_table(folder / "data" / name) for name in ("constraint_to_tokens.tsv", "tokenforms.tsv")
    )
    build = MachineBuilder(tokenizer, len(tokenizer), *tables)
    calls = [
        call for call in json.loads((folder / "case.json").read_text())["calls"] if "constraints" in call
    ]
    assert calls
    for call in calls:
        for name, value in build([call["constraints"]]).items():
            assert torch.equal(value, tensors[call["tensors"][name]])


@pytest.mark.parametrize(
    ("case", "task", "purpose", "mask_type"),
    [
        ("pretraining", "pretrain", "train", "CLR"),
        ("vqa", "vqa", "train", "CLR"),
        ("gqa", "gqa", "train", "CLR"),
        ("nlvr2", "nlvr2", "train", "CLR"),
        ("captioning_train", "caption", "train", "CLR"),
        ("captioning_generate", "caption", "predict", "CLR"),
        *(("retrieval", "retrieval", "evaluate", kind) for kind in ("CLR", "CL", "CR", "LR")),
    ],
)
def test_loaders(case, task, purpose, mask_type, tmp_path):
    folder = golden(case)
    described, tensors = json.loads((folder / "case.json").read_text()), load_file(folder / "io.safetensors")
    data, root = described["data"], shutil.copytree(folder / "data", tmp_path / "data")
    lengths = [data["settings"].get(f"max_{name}_length", 0) for name in ("seq", "img_seq", "seq_a")]
    layout = Layout(*lengths, att_mask_type=mask_type)
    setup = Setup(task, layout, read_answers(root / ANSWER_FILES[task]) if task in ANSWER_FILES else None)
    inputs = Inputs(oscar.BertTokenizer.from_pretrained(folder), layout)
    split = _KINDS[task][0](root / data["entry"], purpose, setup, inputs, Options(captions_per_image=1))
    examples = split
    if task == "retrieval":
        examples = [
            inputs.match(split._text(caption), split.images.read(key)) | {"labels": int(key == caption[0])}
            for key in split.keys
            for caption in split.captions
        ]
    batch = torch.utils.data.default_collate([examples[row] for row in data["rows"]])
    name = data["gives"] if mask_type == "CLR" else mask_type
    call = next(call for call in described["calls"] if call["name"] == name)
    for name in data["exact"]:
        torch.testing.assert_close(
            batch[name], tensors[call["tensors"][name]], atol=0, rtol=0, check_dtype=False
        )
