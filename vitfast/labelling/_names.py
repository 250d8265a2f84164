"""The names of classes, as folders, tables and models spell them."""

import re
import unicodedata
from collections.abc import Sequence


def plain_name(name: str) -> str:
    """A class's name, without the differences that its spelling as a folder or in a table brings."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return " ".join(re.sub(r"(?<=\w)([-_/](?=\w)|\.$)", " ", name).split())


def match_classes(classes: Sequence[str], labels: Sequence[str], owner: str) -> list[int]:
    """A model's index of each class: by name or, where one side has no names, by number or position."""
    if len(classes) != len(labels):
        raise ValueError(f"{owner} has {len(labels)} classes, but the data has {len(classes)}")
    synonyms = {plain_name(name): index for index, label in enumerate(labels) for name in label.split(",")}
    indices = synonyms | {plain_name(label): index for index, label in enumerate(labels)}
    order = [indices.get(plain_name(name), -1) for name in classes]
    positions = list(range(len(labels)))
    if sorted(order) == positions:
        return order
    if all(map(str.isdecimal, classes)) and sorted(map(int, classes)) == positions:
        return list(map(int, classes))
    if all(re.fullmatch(r"n\d{8}", name) for name in classes):  # ImageNet's classes go by rising WordNet id
        return [sorted(classes).index(name) for name in classes]
    if all(label == f"LABEL_{index}" for index, label in enumerate(labels)):
        return positions
    stranger = next(
        name for name, index in zip(classes, order, strict=True) if index < 0 or order.count(index) > 1
    )
    known = ", ".join(map(repr, labels[:5])) + (", ..." if len(labels) > 5 else "")
    raise ValueError(f"{owner} has no class of its own for {stranger!r}; its classes are {known}")
