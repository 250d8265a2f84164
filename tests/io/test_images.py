import numpy as np
import pytest
from PIL import Image

from vitfast.io._images import find_images, open_image

GREYS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
PICTURE = Image.fromarray(GREYS).convert("RGB")


@pytest.mark.parametrize(
    ("stored", "suffix"),
    [
        *((PICTURE.convert(mode), "png") for mode in ("L", "LA", "RGBA")),
        (PICTURE.quantize(), "gif"),
        (PICTURE.convert("CMYK"), "tif"),
        (Image.fromarray(GREYS.astype(np.uint16) * 257), "png"),
    ],
)
def test_every_mode_gives_the_same_rgb(stored, suffix, tmp_path):
    stored.save(path := tmp_path / f"写真 é.{suffix.upper()}")
    assert np.array_equal(open_image(path), PICTURE)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(open_image(tmp_path / "turned.png"), PICTURE)


@pytest.mark.parametrize("contents", [b"", b"not a picture", b"P6 9 9 255 cut", b"P6 60000 60000 255 huge"])
def test_an_unreadable_or_huge_file_is_named(contents, tmp_path):
    (tmp_path / "bad.ppm").write_bytes(contents)
    with pytest.raises(ValueError, match=r"bad\.ppm: not a readable picture"):
        open_image(tmp_path / "bad.ppm")


def test_stray_files_in_a_folder_are_passed_over(tmp_path):
    for name in ("b.JPG", "deep/a.png", "._b.JPG", ".cache/c.png", "Thumbs.db", "notes.txt", "x.png/y.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_images([tmp_path]) == [tmp_path / "b.JPG", tmp_path / "deep/a.png"]
    with pytest.raises(ValueError, match="holds no pictures"):
        find_images([tmp_path / "x.png"])
    with pytest.raises(FileNotFoundError, match="absent"):
        find_images([tmp_path / "absent"])
