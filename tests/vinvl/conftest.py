import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.detectors import random_detector
from vitfast.cli import main
from vitfast.oscar import BertConfig, BertTokenizer
from vitfast.oscar._inputs import Layout
from vitfast.oscar._pipeline import Pipeline, model_class
from vitfast.oscar._setup import Setup

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "thing", *"abcdefgh123456"]
ANSWERS = {"yes": 0, "no": 1, "two": 2}


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    random_detector().save_pretrained(folder := tmp_path_factory.mktemp("detector"))
    return folder


@pytest.fixture
def photos(tmp_path):
    """Seven pictures of noise, in two shapes."""
    (folder := tmp_path / "photos").mkdir()
    rng = np.random.default_rng(0)
    for index in range(7):
        pixels = rng.integers(256, size=(40, 60, 3) if index % 3 else (50, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"photo_{index:03}.png")
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A random OSCAR+ for each task, with weights large enough for the regions to matter."""
    folder = tmp_path_factory.mktemp("oscar")
    (folder / "vocab.txt").write_text("\n".join(TOKENS))
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    regions = {
        "img_feature_dim": 38,
        "img_feature_type": "frcnn",
        "initializer_range": 0.2,
        "loss_type": "xe",
    }
    for setup, labels in [
        (Setup("caption", Layout(24, 10, max_seq_a_length=8, max_gen_length=8)), 2),
        (Setup("vqa", Layout(24, 10), ANSWERS), 3),
        (Setup("retrieval", Layout(24, 10)), 2),
    ]:
        torch.manual_seed(0)
        model = model_class(setup)(BertConfig(len(TOKENS), num_labels=labels, **sizes, **regions))
        Pipeline(model, BertTokenizer(folder / "vocab.txt"), setup).save(folder / setup.task)
    return folder


@pytest.fixture
def vitfast(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run
