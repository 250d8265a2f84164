"""Finding and opening users' pictures."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from vitfast.io._folders import files_in

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITES = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1)  # what white may be in a picture of wide integers or floats


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Files as given, and the pictures at any depth of each folder, in order of name."""
    found: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
        if not path.is_dir():
            found.append(path)
        elif pictures := pictures_in(path):
            found += map(Path, pictures)
        else:
            raise ValueError(f"{path}: this folder holds no pictures")
    return found


def pictures_in(folder: str | os.PathLike[str]) -> list[str]:
    return files_in(folder, _SUFFIXES)


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    """A picture as upright 8-bit RGB. Pillow refuses one past its pixel limit before decoding it."""
    try:
        with Image.open(path) as stored:
            return upright_rgb(stored)
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, Pillow's decoders raise errors of a dozen kinds
        raise ValueError(f"{path}: not a readable picture ({error})") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    """A copy in 8-bit RGB, as a viewer shows it: turned as its EXIF tag says, and on a background."""
    image.load()  # which already turns a TIFF
    turn = None
    with suppress(Exception):  # a damaged EXIF block does not cost the picture
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode[0] in "IF":  # Pillow would clip these, not scale them
        image = _eight_bits(np.asarray(image))
    image = _on_background(image) if image.has_transparency_data else image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _eight_bits(values: np.ndarray) -> Image.Image:
    """No file says how much of its depth it uses, so the brightest value tells."""
    low, high = float(values.min()), float(values.max())
    white = next((white for white in _WHITES if high <= white), 0)
    if not (white and low >= 0 and (high == 0 or 17 * high >= white)):
        raise ValueError(f"values from {low:g} to {high:g} do not tell what is white: save it in 8 bits")
    return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))


def _on_background(image: Image.Image) -> Image.Image:
    """On white, or on black if nothing would show on white."""
    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    for colour in ("white", "black"):
        (shown := Image.new("RGB", image.size, colour)).paste(image, mask=image)
        if shown.getextrema() != ((255, 255),) * 3:
            break
    return shown
