"""The items of a JSON array, read one at a time, so that memory does not grow with the file."""

import os
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TextIO

import ijson

from vitfast.io._text import DEEPEST_SETTINGS, LONGEST_LINE, open_text

_CHUNK = 2**18
_DEPTH = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}
_HALF_A_PAIR = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def holds_list(path: str | os.PathLike[str]) -> bool:
    with open_text(path) as file:
        return file.read(_CHUNK).lstrip().startswith("[")


def json_items(path: str | os.PathLike[str]) -> Iterator[Any]:
    if not holds_list(path):
        raise ValueError(f"{path}: expected a JSON list")
    count = 0
    with open_text(path) as file:
        try:
            for item in ijson.items(ijson.parse(_events(file)), "item"):
                count += 1
                yield item
        except (ijson.JSONError, ArithmeticError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{path}, item {count + 1}: not valid JSON ({reason})") from error


def _events(file: TextIO) -> Iterator[tuple[str, object]]:
    """ijson's memory grows with the square of the depth. Its own floats come with a limit on integers."""
    depth = unparsed = 0

    def pieces() -> Iterator[bytes]:
        nonlocal unparsed
        for chunk in _chunks(file):
            if unparsed > LONGEST_LINE + _CHUNK:  # it would scan so long a text anew with each chunk
                raise ijson.JSONError(f"a text is longer than {LONGEST_LINE:,} characters")
            unparsed += len(chunk)
            yield chunk.encode()

    for event, value in ijson.basic_parse(ijson.from_iter(pieces())):
        unparsed = 0
        if (depth := depth + _DEPTH.get(event, 0)) > DEEPEST_SETTINGS:
            raise ijson.JSONError(f"nested more than {DEEPEST_SETTINGS} deep")
        yield event, float(value) if type(value) is Decimal else value


def _chunks(file: TextIO) -> Iterator[str]:
    """With U+FFFD for half of a surrogate pair, which ijson would join to whatever follows."""
    while chunk := file.read(_CHUNK):
        pieces = [chunk]
        while "\\" in pieces[-1][-_LONGEST_ESCAPE:]:
            pieces.append(file.read(_LONGEST_ESCAPE))
        yield _HALF_A_PAIR.sub(lambda match: match[1] or "\ufffd", "".join(pieces))
