import random
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image

from tests.support.twins import assert_close
from tests.vit_bert.world import COLOURS, SENTENCES, WORDS, tokenizer
from vitfast.io._images import open_image
from vitfast.labelling import ImageFolder, Pixels, image_processor
from vitfast.labelling._metrics import classification_metrics, regression_metrics
from vitfast.labelling._sentences import Sentences, Tokens
from vitfast.vit_bert._text import MaskedText, Passages

PIXELS = Pixels(image_processor(SimpleNamespace(image_size=12, num_channels=3)))
SINGLES, PAIRS, BINARY = [["a"], ["b"]], [["a", "b"], ["c", "d"]], ["0", "1"]


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_pictures_are_prepared_as_the_saved_processor_does(world):
    data = ImageFolder(world / "train", PIXELS)
    batch = data.collate([data[0], data[35]])
    pictures = [
        open_image(data.files[index]).resize((12, 12), Image.Resampling.BILINEAR) for index in (0, 35)
    ]
    assert_close(batch["pixel_values"], torch.tensor(np.array(pictures)).permute(0, 3, 1, 2) / 127.5 - 1)
    assert (data.classes, batch["labels"].tolist()) == (COLOURS, [0, 2])


def test_stray_and_unreadable_files(world, tmp_path):
    root = shutil.copytree(world / "held-out", tmp_path / "pictures")
    for name in (
        "notes.txt",
        "red/Thumbs.db",
        "red/._0.png",
        ".cache/0.png",
        "@eaDir/0.png",
        "docs/a.pdf",
        "blue/0.png",
    ):
        write(root / name, "not a picture")
    data = ImageFolder(root, PIXELS)
    assert len(data) == 21
    with pytest.raises(ValueError, match=r"0\.png: not a readable picture"):
        data[0]
    with pytest.warns(UserWarning, match=r"0\.png"):
        assert np.array_equal(
            ImageFolder(root, PIXELS, training=True)[0]["pixel_values"], data[1]["pixel_values"]
        )


def test_folders_are_matched_to_a_model_by_name(world, tmp_path):
    shutil.copytree(world / "train/red", tmp_path / "Red")
    assert set(ImageFolder(tmp_path, PIXELS, COLOURS).labels) == {2}
    with pytest.raises(ValueError, match="Red: the model has no class"):
        ImageFolder(tmp_path, PIXELS, ["blue", "green"])
    with pytest.raises(ValueError, match="for each class, but found 1"):
        ImageFolder(tmp_path, PIXELS)
    shutil.copytree((tmp_path / "Red").rename(tmp_path / "train"), tmp_path / "val")
    with pytest.raises(ValueError, match="holds splits"):
        ImageFolder(tmp_path, PIXELS)


def test_folders_that_may_be_one_class_must_be_listed(world, tmp_path):
    for name in ("a-b", "A_B"):
        shutil.copytree(world / "held-out/red", tmp_path / name)
    shutil.copy(world / "held-out/red/0.png", tmp_path)
    with pytest.warns(UserWarning, match="1 pictures in no class's folder"):
        assert ImageFolder(tmp_path, PIXELS, ["a-b", "A_B"]).labels.tolist() == [1] * 7 + [0] * 7
    with pytest.raises(ValueError, match="may be one class"):
        ImageFolder(tmp_path, PIXELS)


def test_passages_hold_every_word_once_however_the_file_was_saved(tmp_path):
    files = {"a.txt": "\ufeffone two\r\n\r\nthree four\r", "b.txt": "", "c.TXT": "é", "d.md": "x"}
    for name, content in files.items():
        write(tmp_path / name, content)
    passages = Passages([tmp_path], words=3)
    assert [passages[i].split() for i in range(len(passages))] == [["one", "two", "three"], ["four"], ["é"]]
    unspaced = Passages([write(tmp_path / "long", "漢字" * 500)], words=3)
    assert len(unspaced) > 5
    assert "".join(unspaced[i] for i in range(len(unspaced))) == "漢字" * 500


@pytest.mark.parametrize(
    ("content", "message"), [(b"caf\xe9 au lait", "UTF-8 text at byte 3"), (" \n", "no text")]
)
def test_unusable_text_is_refused_at_once(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        Passages([write(tmp_path / "a.txt", content)], words=3)


def test_masking_follows_berts_recipe(tmp_path):
    random.seed(0)
    data = MaskedText([write(tmp_path / "a.txt", "good [SEP] cats " * 99)], tokenizer(), 22)
    batch = data.collate([data[index % len(data)] for index in range(500)])
    ids, labels, chosen = batch["input_ids"], batch["labels"], batch["labels"] != -100
    assert chosen.sum(dim=1).unique().tolist() == [3]
    assert (labels.where(chosen, ids) == WORDS.index("[SEP]")).nonzero()[:, 1].unique().tolist() == [21]
    assert (ids[chosen] == WORDS.index("[MASK]")).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (ids[chosen] == labels[chosen]).float().mean() == pytest.approx(0.1, abs=0.03)


def test_next_sentence_labels_tell_the_truth(tmp_path):
    random.seed(0)
    text, words = " ".join(SENTENCES * 40), tokenizer()
    data, outcomes = MaskedText([write(tmp_path / "a.txt", text)], words, 20, next_sentence=True), Counter()
    for example in (data[index % len(data)] for index in range(200)):
        ids = torch.where(example["labels"] == -100, example["input_ids"], example["labels"]).tolist()
        first, second, _ = " ".join(words.convert_ids_to_tokens(ids[1:])).split(" [SEP]")
        assert first[-1] in ".!"
        assert example["token_type_ids"].sum() == len(second.split()) + 1
        outcomes[int(example["next_sentence_label"]), first + second in text] += 1
    assert outcomes[0, False] == 0
    assert 80 < outcomes[0, True] < 120
    assert outcomes[1, False] > 60  # one random sentence in five does happen to be the next


@pytest.mark.parametrize(
    ("content", "texts", "classes", "labels"),
    [
        ('gj04\t1\t\t"a\ngj04\t0\t*\tb\n', [['"a'], ["b"]], BINARY, [1, 0]),
        ("sentence\tlabel\na \t10\nb\t2.0\n", SINGLES, ["2.0", "10"], [1, 0]),
        ("\ufeffQuality\t#1 ID\t#1 String\t#2 String\n1\t5\ta\tb\n0\t7\tc\td\n", PAIRS, BINARY, [1, 0]),
        ("id,question1,question2,is_duplicate\n7,a,b,0\n8,c,d,1\n", PAIRS, BINARY, [0, 1]),
        ("index\tquestion\tsentence\tlabel\n0\ta\tb\tNo\n1\tc\td\tyes\n", PAIRS, ["No", "yes"], [0, 1]),
        ("sentence1\tsentence2\tlabel1\tgold_label\na\tb\tx\tz\nc\td\tx\ty\n", PAIRS, ["y", "z"], [1, 0]),
        ("sentence1\tsentence2\tscore\na\tb\t5.000\nc\td\t1.000\n", PAIRS, ["score"], [5, 1]),
        ("text,label\na,Thé\nb,the\u0301\nb,tea\n", [*SINGLES, ["b"]], ["tea", "Thé"], [1, 1, 0]),
        ("sentence1;sentence2;label\na;b;3,8\nc;d;1\n", PAIRS, ["score"], [3.8, 1]),
        ('{"text": "a", "label": true}\n{"text": "b", "label": false}', SINGLES, ["false", "true"], [1, 0]),
    ],
)
def test_glue_layouts(tmp_path, content, texts, classes, labels):
    data = Sentences(write(tmp_path / "table", content), Tokens(tokenizer(), 8))
    assert (data.texts, data.classes, data.labels) == (texts, classes, labels)


@pytest.mark.parametrize(
    ("content", "classes", "message"),
    [
        ("index\tsentence\n0\ta\n", None, "--columns"),
        ("text,label\n", None, "no rows"),
        ("text,label\na,1\nb,\n", None, "line 3: the label is missing"),
        ("text,label\na,1\nb,N/A\n", None, "line 3: the label is missing"),
        ("text,label\na,1\nb,1\n", None, "same label"),
        ("text,label\na,1\nb,-1\n", BINARY, "line 3: label '-1' is not one of 0, 1"),
        ("text,label\na,1.5\nb,high\n", None, "line 3: label 'high' is not a number"),
        ("text;label\na;3,800\n", None, "line 2: the comma"),
    ],
)
def test_faulty_tables_are_named(tmp_path, content, classes, message):
    with pytest.raises(ValueError, match=message):
        Sentences(write(tmp_path / "table", content), Tokens(tokenizer(), 8), classes)


def test_metrics():
    x, y = np.random.default_rng(0).integers(3, size=(2, 50))
    y[:20] = x[:20]
    expected = [scipy.stats.pearsonr(x, y)[0], scipy.stats.spearmanr(x, y)[0], np.mean((x - y) ** 2)]
    assert [regression_metrics(x, y)[name] for name in ("pearson", "spearman", "mse")] == pytest.approx(
        expected
    )
    a, b = (np.eye(3)[labels] - np.eye(3)[labels].mean(axis=0) for labels in (x, y))
    matthews = (a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())
    assert classification_metrics(x, y, 3) == pytest.approx(
        {"accuracy": np.mean(x == y), "matthews": matthews}
    )
    found = classification_metrics([1, 1, 1, 0, 0], [1, 1, 0, 0, 0], 2)
    assert found == pytest.approx({"accuracy": 0.8, "matthews": 2 / 3, "f1": 0.8})
    assert classification_metrics([0, 0], [0, 1], 2) == {"accuracy": 0.5, "matthews": 0, "f1": 0}
