"""The forms that a picture comes in: a file, a PIL image, or a row of a TSV file."""

import base64
import io
import os
from dataclasses import dataclass

from PIL import Image

from vitfast.io import TsvFile, decode_image, open_image, upright_rgb


@dataclass(frozen=True)
class TsvPicture:
    """A row whose last field is a picture's file in base64."""

    file: TsvFile
    row: int

    def __str__(self) -> str:
        return self.file.where(self.row)

    def read_bytes(self) -> bytes:
        text = self.file[self.row][-1]
        try:
            return base64.b64decode(text, validate=True)
        except ValueError as error:
            raise ValueError(f"{self}: expected a picture in base64 ({error})") from error


Picture = str | os.PathLike[str] | Image.Image | TsvPicture


def open_picture(picture: Picture, white: float | None = None) -> Image.Image:
    """A copy in upright 8-bit RGB."""
    if isinstance(picture, Image.Image):
        return upright_rgb(picture, white)
    if isinstance(picture, TsvPicture):
        return decode_image(io.BytesIO(picture.read_bytes()), picture, white)
    if isinstance(picture, (str, os.PathLike)):
        return open_image(picture, white)
    raise TypeError(f"a picture is a path or a PIL image, not {type(picture).__name__}")
