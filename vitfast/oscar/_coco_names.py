"""The 80 class names of COCO (Lin et al., 2014), to which the tags of the released VQA data are limited."""

import re

_LISTED = """
person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard,
surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv,
laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase,
scissors, teddy bear, hair drier, toothbrush
"""
COCO_NAMES = frozenset(name.strip() for name in _LISTED.split(","))
_ANY_NAME = re.compile(rf"\b(?:{'|'.join(sorted(COCO_NAMES))})\b", re.IGNORECASE)


def is_coco_name(name: str) -> bool:
    return " ".join(name.lower().replace("_", " ").split()) in COCO_NAMES


def candidate_names(tags: str) -> list[str]:
    """Of a question's tags, in which only a semicolon would tell where a name ends."""
    return tags.split(";") if ";" in tags else _ANY_NAME.findall(tags)
