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

# Short queries are the hardest texts for int8, since their special tokens carry most of the mean.
QUERIES = """\
weather; a; 2024; news; translate; maps; recipe; jobs; hello; Paris; opening hours; tax deadline;
bus times; Who won?; dog names; euro rate; 😀😀😀; wifi not working; python list sort; red shoes size 9;
best pizza near me; cheap flights to lisbon; how do I reset my password; is it going to rain;
The ferry leaves at noon.; symptoms of flu; how to boil an egg; capital of Peru;
train to Leeds tomorrow; what is a prime number; error 404; buy a used bike; meaning of life;
convert 5 miles to km; films like Alien; why is the sky blue; cancel my order; laptop will not start;
history of Rome; easy guitar songs; dentist open on Sunday; thank you!; when does the boat sail;
A cat sleeps.; mortgage calculator; lost passport; how tall is Everest; good morning"""


def queries() -> list[str]:
    return [query.strip() for query in QUERIES.split(";")]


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
