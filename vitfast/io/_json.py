"""The items of a JSON array, read one at a time, so that memory does not grow with the file."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, TextIO

from vitfast.io._text import LONGEST_LINE, open_text

_CHUNK = 2**16
_SPACE, _DELIMITER = re.compile(r"\s*"), re.compile(r"\s*([,\]])")
_decode = json.JSONDecoder().raw_decode


def json_items(path: str | os.PathLike[str]) -> Iterator[Any]:
    return (item for _, item in numbered_items(path))


def holds_list(path: str | os.PathLike[str]) -> bool:
    with _open(path) as file:
        return _Window(file).next_character() == "["


def numbered_items(path: str | os.PathLike[str]) -> Iterator[tuple[int, Any]]:
    """Each item, after the line on which it begins."""
    with _open(path) as file:
        window = _Window(file)
        if window.next_character() != "[":
            raise ValueError(f"{path}: expected a JSON list")
        window.move_to(window.start + 1)
        if closed := window.next_character() == "]":
            window.move_to(window.start + 1)
        while not closed:
            window.next_character()
            line = window.line
            try:
                item, closed = window.take_item()
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise ValueError(f"{path}, line {line}: not valid JSON ({reason})") from error
            yield line, item
        if window.next_character():
            raise ValueError(f"{path}, line {window.line}: not valid JSON (more follows the list)")


def _open(path: str | os.PathLike[str]) -> AbstractContextManager[TextIO]:
    """In any encoding that `json.loads` takes."""
    with open(path, "rb") as file:
        return open_text(path, json.detect_encoding(file.read(4)))


class _Window:
    """The part of a file that has been read, of which `text[start:]` is yet to be parsed."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.start, self.line = file, "", 0, 1

    def move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.start, end)
        self.start = end

    def next_character(self) -> str:
        """Pass over space. It is empty at the end of the file."""
        while True:
            self.move_to(_SPACE.match(self.text, self.start).end())  # type: ignore[union-attr]
            if self.start < len(self.text) or not self._grow():
                return self.text[self.start : self.start + 1]

    def take_item(self) -> tuple[Any, bool]:
        """An item is whole only once its delimiter is in sight. Also tells whether it is the last."""
        while True:
            try:
                item, end = _decode(self.text, self.start)
                if not (delimiter := _DELIMITER.match(self.text, end)):
                    raise json.JSONDecodeError("Expecting ',' or ']'", self.text, end)
                self.move_to(delimiter.end())
                return item, delimiter[1] == "]"
            except json.JSONDecodeError as error:
                if len(self.text) - self.start > LONGEST_LINE:
                    raise ValueError(f"{error.msg}, or over {LONGEST_LINE:,} characters") from error
                if not self._grow():
                    raise

    def _grow(self) -> bool:
        rest = self.text[self.start :]
        self.text, self.start = rest + self.file.read(max(_CHUNK, len(rest))), 0
        return len(self.text) > len(rest)
