"""The names of classes, as folders, tables and models spell them."""

import math
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence

Label = float | str

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def plain_name(name: str) -> str:
    """A class's name, without the differences that its spelling as a folder or in a table brings."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return " ".join(re.sub(r"(?<=\w)([-_/](?=\w)|\.$)", " ", name).split())


def meaning(name: str) -> Label:
    """A number if it is one. Names of one meaning may be one class, as 007 and 7, or a_b and A-B."""
    number = name.replace(",", ".")
    return float(number) if _NUMBER.fullmatch(number) and math.isfinite(float(number)) else plain_name(name)


def caseless(name: str) -> str:
    """Names that agree in this are one class, as Spam and spam, or 1 and 1.0, unless both are listed."""
    return re.sub(r"^([-+]?\d+)[.,]0*$", r"\1", unicodedata.normalize("NFC", name).casefold())


def find_classes(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """The index of each name among the classes: of its very spelling, or else of the only one like it."""
    if all(name == f"LABEL_{index}" for index, name in enumerate(classes)):  # transformers' word for none
        is_numbered = all(isinstance(meaning(name), float) for name in names)
        classes = [name.removeprefix("LABEL_") for name in classes] if is_numbered else classes
    found: list[int | None] = [None] * len(names)
    for form in (meaning, caseless, str):  # the strictest has the last word
        alike = defaultdict(list)
        for index, name in enumerate(classes):
            alike[form(name)].append(index)
        for position, name in enumerate(names):
            if len(indices := alike.get(form(name), [])) == 1:
                found[position] = indices[0]
    return found


def same_classes(names: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """The index of each name, if they are the classes in some order. One output is a score by any name."""
    found = [0] if len(names) == 1 else [index for index in find_classes(names, classes) if index is not None]
    return found if len(names) == len(classes) == len(set(found)) else None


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
        warnings.warn(
            f"{owner} does not name its classes, so they are taken in the data's order", stacklevel=1
        )
        return positions
    stranger = next(
        name for name, index in zip(classes, order, strict=True) if index < 0 or order.count(index) > 1
    )
    known = ", ".join(map(repr, labels[:5])) + (", ..." if len(labels) > 5 else "")
    raise ValueError(f"{owner} has no class of its own for {stranger!r}; its classes are {known}")
