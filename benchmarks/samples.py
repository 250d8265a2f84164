"""Real text and photographs that need no download of data."""

import random
import re
from pydoc_data.topics import topics

from PIL import Image

PHOTOS = (
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "brick",
    "clock",
    "coins",
    "camera",
    "hubble_deep_field",
    "grass",
)


def texts(count: int) -> list[str]:
    """Paragraphs of prose from Python's reference manual, of 4 to 120 words."""
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    prose = {
        text
        for text in paragraphs
        if re.fullmatch(r"[A-Z][^>=|]*[.:]", text) and 4 <= len(text.split()) <= 120
    }
    return random.Random(0).sample(sorted(prose), count)


def photos(count: int) -> list[Image.Image]:
    """Random crops of scikit-image's photographs, each at least half as wide as the whole."""
    from skimage import data

    wholes, draw, crops = (
        [Image.fromarray(getattr(data, name)()).convert("RGB") for name in PHOTOS],
        random.Random(0),
        [],
    )
    for index in range(count):
        whole = wholes[index % len(wholes)]
        side = draw.uniform(0.5, 1) * min(whole.size)
        left, top = (draw.uniform(0, extent - side) for extent in whole.size)
        crops.append(whole.crop((left, top, left + side, top + side)))
    return crops
