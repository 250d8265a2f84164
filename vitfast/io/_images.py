"""Finding and opening users' pictures."""

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from vitfast.io._folders import files_in, is_hidden
from vitfast.io._limits import Range

WHITE = Range(1e-12, 1e12)

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
_UNREAD_SUFFIXES = {".heic", ".heif", ".jxl", ".jp2", ".dcm", ".dng", ".arw", ".cr2", ".cr3", ".nef"}
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MOST_12_BITS, _MOST_16_BITS = 2**12 - 1, 2**16 - 1


class UnknownWhiteError(ValueError):
    """The picture is sound, but its file does not tell which value is white."""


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
    found: dict[bool, list[str]] = {True: [], False: []}
    for path in files_in(folder, _SUFFIXES | _UNREAD_SUFFIXES):
        found[os.path.splitext(path)[1].lower() in _SUFFIXES].append(path)
    if unread := found[False]:
        warnings.warn(
            f"{len(unread):,} pictures such as {unread[0]} are passed over: convert them to JPEG or PNG",
            stacklevel=2,
        )
    return found[True]


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not is_hidden(path.name) and path.is_file()


def open_image(path: str | os.PathLike[str], white: float | None = None) -> Image.Image:
    """A picture as `upright_rgb` gives it."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
        with open(path, "rb") as file:
            return decode_image(file, path, white)
    except OSError as error:
        raise ValueError(f"{path}: not a readable picture ({error.strerror})") from error


def decode_image(file: BinaryIO, name: object, white: float | None = None) -> Image.Image:
    """`name` is for messages. Pillow refuses a picture past its pixel limit before decoding it."""
    try:
        with Image.open(file) as stored:
            return upright_rgb(stored, white)
    except MemoryError:
        raise
    except UnknownWhiteError as error:
        raise UnknownWhiteError(f"{name}: {error}") from None
    except UnidentifiedImageError as error:
        raise ValueError(f"{name}: not a readable picture (its format is unknown)") from error
    except Exception as error:  # on a damaged file, Pillow's decoders raise errors of a dozen kinds
        raise ValueError(f"{name}: not a readable picture ({error})") from error


def upright_rgb(image: Image.Image, white: float | None = None) -> Image.Image:
    """A copy in 8-bit RGB, as a viewer shows it: turned as its EXIF tag says, and on a background.

    Args:
        white: the value of white in a picture of 16 bits or more. Other pictures state their own.
    """
    bits = _unsigned_bits(image)
    image.load()  # which already turns a TIFF
    turn = None
    with suppress(Exception):  # a damaged EXIF block does not cost the picture
        turn = _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode[0] in "IF":  # Pillow would clip these, not scale them
        image = _eight_bits(image, bits, white)
    elif bits == 16:
        _check_upper_bytes(image, white)
    image = _on_background(image) if image.has_transparency_data else image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _unsigned_bits(image: Image.Image) -> int | None:
    """The depth that the file states. Only a picture that is not yet decoded tells all."""
    if isinstance(image, TiffImageFile):
        is_unsigned = image.tag_v2.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
        return image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0] if is_unsigned else None
    layout = str(getattr(image, "tile", "")) if image.format in ("PNG", "PPM") else ""
    return 16 if ";16" in image.mode + layout else None


def _eight_bits(image: Image.Image, bits: int | None, white: float | None) -> Image.Image:
    values = np.asarray(image, np.float32)
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    if bits == 12:
        white = _MOST_12_BITS
    elif image.format == "PPM" and image.mode == "I" and bits is None:
        white = _MOST_16_BITS  # Pillow has scaled it from the header's white
    elif white is not None:
        WHITE.check("white", white)
    elif bits == 16 and not 0 < values.max() <= _MOST_12_BITS:
        white = _MOST_16_BITS
    else:
        doubt = "its 16 bits hold only 12 or fewer" if bits == 16 else "its file states no depth"
        raise UnknownWhiteError(
            f"{doubt}, with values from {values.min():g} to {values.max():g}: say what is white with --white"
        )
    grey = (values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    is_negative = (
        isinstance(image, TiffImageFile) and image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0
    )
    return Image.fromarray(255 - grey if is_negative else grey)


def _check_upper_bytes(image: Image.Image, white: float | None) -> None:
    """Of 16-bit colour Pillow keeps the upper byte alone, which is too little to scale."""
    if white is None and 0 < np.asarray(image)[..., :3].max() <= _MOST_12_BITS >> 8:
        raise UnknownWhiteError(
            "its 16 bits hold only 12 or fewer: save it in 8 bits or, if it is so dark, give --white 65535"
        )
    if white not in (None, _MOST_16_BITS):
        raise UnknownWhiteError(f"in 16-bit colour, white can only be {_MOST_16_BITS}: save it in 8 bits")


def _on_background(image: Image.Image) -> Image.Image:
    """On white, or on black if nothing would show on white."""
    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    for colour in ("white", "black"):
        (shown := Image.new("RGB", image.size, colour)).paste(image, mask=image)
        if shown.getextrema() != ((255, 255),) * 3:
            break
    return shown
