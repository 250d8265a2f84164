"""Finding and opening users' pictures."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

IMAGE_SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".gif",
        ".jfif",
        ".jpe",
        ".jpeg",
        ".jpg",
        ".pgm",
        ".png",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)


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


def pictures_in(folder: Path) -> list[str]:
    """In strings, since a data set has millions of pictures, and a Path takes ten times as long."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        for name in names:
            if name[0] != "." and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES:
                found.append(os.path.join(parent, name))
    return sorted(filter(os.path.isfile, found), key=lambda path: path.split(os.sep))


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    """A picture as upright 8-bit RGB. Pillow refuses one past its pixel limit before decoding it."""
    try:
        with Image.open(path) as stored:
            return upright_rgb(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: not a readable picture ({error})") from error


def upright_rgb(image: Image.Image) -> Image.Image:
    """A copy in 8-bit RGB, turned as its EXIF tag says."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip rather than scale
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image.convert("RGB")
