import numpy as np
import pytest
from PIL import Image

from tests.support.detectors import random_detector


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
