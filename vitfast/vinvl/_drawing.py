"""Pictures for people: labelled boxes, and contact sheets."""

import colorsys
from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw, ImageFont

from vitfast.io import whole_characters

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_THUMBNAIL, _COLUMNS, _LINE, _GAP = 192, 5, 20, 8  # of a contact sheet; pixels, but for the columns
_LONGEST_LABEL = 200


def draw_boxes(canvas: Image.Image, boxes: Sequence[Sequence[float]], labels: Sequence[str]) -> Image.Image:
    """In place, with the first box on top. A label lies at its box's corner, or as near to it as fits."""
    pen, line = ImageDraw.Draw(canvas), max(1, max(canvas.size) // 400)
    font = ImageFont.load_default(max(10, max(canvas.size) // 60))
    for index, ((x1, y1, x2, y2), label) in reversed(list(enumerate(zip(boxes, labels, strict=True)))):
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.6, 1))
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=line)
        text = _fitted(label, font, canvas.width)
        *_, width, height = pen.textbbox((0, 0), text, font, "lt")
        x, y = max(0, min(x1, canvas.width - width)), max(0, min(y1, canvas.height - height))
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x, y), text, "black", font, "lt")
    return canvas


def sheet_size(counts: Sequence[int]) -> tuple[int, int]:
    """Of a contact sheet whose sections have these numbers of pictures."""
    rows = sum(-(-count // _COLUMNS) for count in counts)
    width = _GAP + min(max(*counts, 2), _COLUMNS) * (_THUMBNAIL + _GAP)
    return width, _GAP + len(counts) * _LINE + rows * (_THUMBNAIL + _LINE + _GAP)


def contact_sheet(
    titles: Sequence[str], captions: Sequence[Sequence[str]], pictures: Iterable[Image.Image]
) -> Image.Image:
    """A section for each title, with a picture over each of its captions. Pictures are taken one by one."""
    sheet = Image.new("RGB", sheet_size([len(own) for own in captions]), "white")
    pen, font, pictures, y = ImageDraw.Draw(sheet), ImageFont.load_default(13), iter(pictures), _GAP
    for title, own in zip(titles, captions, strict=True):
        pen.text((_GAP, y), _fitted(title, font, sheet.width - 2 * _GAP), "black", font)
        y += _LINE
        for start in range(0, len(own), _COLUMNS):
            for column, caption in enumerate(own[start : start + _COLUMNS]):
                x, picture = _GAP + column * (_THUMBNAIL + _GAP), next(pictures)
                picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
                sheet.paste(picture, (x + (_THUMBNAIL - picture.width) // 2, y + _THUMBNAIL - picture.height))
                pen.text((x, y + _THUMBNAIL + 2), _fitted(caption, font, _THUMBNAIL), "black", font)
            y += _THUMBNAIL + _LINE + _GAP
    return sheet


def _fitted(text: str, font: Font, width: float) -> str:
    """On one line, and without as much of its end as would not fit."""
    text = whole = " ".join(whole_characters(text).split())
    for length in range(min(len(whole), _LONGEST_LABEL), -1, -1):
        if font.getlength(text := whole if length == len(whole) else f"{whole[:length]}..") <= width:
            break
    return text
