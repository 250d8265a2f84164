import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from vitfast.io import UnknownWhiteError, find_images, open_image, upright_rgb

GREYS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
PICTURE = Image.fromarray(GREYS).convert("RGB")


@pytest.mark.parametrize(
    ("stored", "suffix"),
    [
        *((PICTURE.convert(mode), "png") for mode in ("L", "LA", "RGBA")),
        (PICTURE.quantize(), "gif"),
        (PICTURE.convert("CMYK"), "tif"),
        (Image.fromarray(GREYS.astype(np.uint16) * 257), "png"),
        (Image.fromarray(GREYS.astype(np.uint16) * 257), "tif"),
        (Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS])), "png"),  # black ink on nothing
        (Image.fromarray(np.dstack([0 * GREYS + 255, GREYS])), "png"),  # white ink
    ],
)
def test_every_mode_gives_the_same_rgb(stored, suffix, tmp_path):
    stored.save(path := tmp_path / f"写真 é.{suffix.upper()}")
    assert np.array_equal(open_image(path), PICTURE)


@pytest.mark.parametrize("mode", Image.MODES)
def test_no_mode_turns_black(mode):
    image = Image.new(mode, (2, 2), (200,) * Image.getmodebands(mode) if mode[0] not in "IF" else 200)
    if mode[0] == "P":
        image.putpalette(bytes(range(256)) * 3)
    assert np.mean(upright_rgb(image, white=255)) > 10


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        (np.uint16, 255, "png"),
        (np.uint16, 4095, "tif"),
        (np.uint16, 4095, "pgm"),
        (np.int32, 255, "tif"),
        (np.float32, 255, "tif"),
        (np.float32, 1, "tif"),
    ],
)
def test_a_white_that_the_file_leaves_open_must_be_given(dtype, white, suffix, tmp_path):
    Image.fromarray((GREYS * (white / 255)).astype(dtype)).save(path := tmp_path / f"a.{suffix}")
    with pytest.raises(UnknownWhiteError, match=rf"a\.{suffix}.*what is white with --white"):
        open_image(path)
    assert np.array_equal(open_image(path, white), PICTURE)


@pytest.mark.parametrize(("white", "grey"), [(None, 8), (4095, 128)])
def test_the_brightest_value_does_not_change_the_others(white, grey):
    for brightest in (4096, 20000, 65535):
        assert upright_rgb(Image.fromarray(np.uint16([[2056, brightest]])), white).getpixel((0, 0))[0] == grey


def test_a_stated_white_counts(tmp_path):
    (path := tmp_path / "a.pgm").write_bytes(b"P5 2 1 1023\n" + np.array([0, 50], ">u2").tobytes())
    assert open_image(path).getpixel((1, 0)) == open_image(path, 4095).getpixel((1, 0)) == (12, 12, 12)
    assert np.array_equal(upright_rgb(PICTURE, 4095), PICTURE)


def test_twelve_bits_of_colour_in_sixteen_are_refused(tmp_path):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(struct.pack(">B3H", 0, 4095, 2048, 0))
    (path := tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, pixels, b"IEND"]))
    )
    for white in (None, 4095):
        with pytest.raises(UnknownWhiteError, match="save it in 8 bits"):
            open_image(path, white)
    assert open_image(path, 65535).getpixel((0, 0)) == (15, 8, 0)


def test_a_value_that_is_not_finite_is_refused(tmp_path):
    Image.fromarray(np.float32([[0, np.nan]])).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif.*not finite"):
        open_image(tmp_path / "a.tif", 1)


def test_an_uncompressed_grey_tiff_is_turned_whole(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(GREYS).save(path := tmp_path / "a.tif", exif=exif)
    assert np.array_equal(np.asarray(open_image(path))[..., 0], np.rot90(GREYS, -1))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(orientation, suffix, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    PICTURE.save(path := tmp_path / f"turned.{suffix}", exif=exif)
    with Image.open(path) as stored:
        assert np.array_equal(open_image(path), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize(
    ("block", "size"),
    [  # a quarter turn beside a resolution that is stored as text; noise
        (b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"72", 0), (4, 6)),
        (b"no EXIF at all", (6, 4)),
    ],
)
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_does_not_cost_the_picture(block, size, suffix, tmp_path):
    PICTURE.save(path := tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + block)
    assert open_image(path).size == size


def test_linked_folders_are_followed_once_and_never_back(tmp_path):
    for name in ("set/z/a.png", "store/b.png", "beside/c.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    links = {
        "set/alias": "set/z",
        "set/linked": "store",
        "set/up": ".",
        "store/back": "set",
        "set/x": "set/x",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    with pytest.warns(UserWarning, match="set/x is passed over"):
        assert find_images([tmp_path / "set"]) == [tmp_path / "set/linked/b.png", tmp_path / "set/z/a.png"]


@pytest.mark.parametrize("contents", [b"", b"not a picture", b"P6 9 9 255 cut", b"P6 60000 60000 255 huge"])
def test_an_unreadable_or_huge_file_is_named(contents, tmp_path):
    (tmp_path / "bad.ppm").write_bytes(contents)
    with pytest.raises(ValueError, match=r"bad\.ppm: not a readable picture"):
        open_image(tmp_path / "bad.ppm")


def test_stray_files_in_a_folder_are_passed_over(tmp_path):
    litter = ("._b.JPG", ".cache/c.png", "@eaDir/b.jpg", "#recycle/d.png", "Thumbs.db", "x.png/y.txt")
    for name in ("b.JPG", "deep/a.png", *litter):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_images([tmp_path]) == [tmp_path / "b.JPG", tmp_path / "deep/a.png"]
    with pytest.raises(ValueError, match="holds no pictures"):
        find_images([tmp_path / "x.png"])
    with pytest.raises(FileNotFoundError, match="absent"):
        find_images([tmp_path / "absent"])


def test_pictures_of_a_format_that_is_not_read_are_counted(tmp_path):
    for name in ("a.HEIC", "b.jpg", "c.dng"):
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match=r"2 pictures such as .*a\.HEIC are passed over"):
        assert find_images([tmp_path]) == [tmp_path / "b.jpg"]
