"""Tables of text with named columns: TSV, CSV and JSON Lines, in UTF-8, read a row at a time."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vitfast.io._checkpoints import staged_folder

LONGEST_LINE = 2**24

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 20  # lines; a title or notes may come first
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

Layouts = Sequence[Sequence[str]]


class NoHeaderError(ValueError):
    """No line near the top names the wanted columns."""


class Row(NamedTuple):
    line: int
    values: dict[str, str]  # by the layout's names, in its order; stripped


def read_table(
    path: str | os.PathLike[str], *layouts: Sequence[str], header: Sequence[str] = ()
) -> Iterator[Row]:
    """The rows of a table, in the columns of the first of `layouts` that its header has.

    The header settles the separator. Names match whatever their case, spaces and punctuation.

    Args:
        header: the names of all columns, for a TSV that has no header.
    """
    path = Path(path)
    if header:
        return _rows(path, itertools.chain([(0, list(header))], _records(path, 1, "\t", False)), layouts[0])
    top = list(itertools.islice(read_lines(path), _HEADER_WITHIN))
    first = next((line.strip() for line in top if line.strip()), "")
    if first.startswith("{"):
        return _json_rows(path, layouts)
    for (number, line), separator in itertools.product(enumerate(top, 1), _SEPARATORS):
        names = [_plain(name) for name in line.split(separator)]
        if layout := _match(names, layouts):
            return _rows(path, _records(path, number, separator, '"' in line), layout)
    raise NoHeaderError(f"{path}: {_wanted(layouts)}, but it begins {first[:80]!r}")


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                if len(line) > LONGEST_LINE:
                    raise ValueError(f"{path}, line {number}: longer than {LONGEST_LINE:,} characters")
                yield line
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from error


def write_csv(path: str | os.PathLike[str], rows: Iterable[Iterable[object]], separator: str = ",") -> None:
    """Written whole or not at all. A text that a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    path = Path(path)
    with (
        staged_folder(path.parent) as stage,
        open(stage / path.name, "w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows(map(inert, row) for row in rows)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _match(names: Sequence[str], layouts: Layouts) -> Sequence[str] | None:
    return next((layout for layout in layouts if all(_plain(name) in names for name in layout)), None)


def _wanted(layouts: Layouts) -> str:
    return "expected the columns " + " or ".join(f"({', '.join(layout)})" for layout in layouts)


def _rows(path: Path, records: Iterator[tuple[int, list[str]]], layout: Sequence[str]) -> Iterator[Row]:
    start, names = next(records)
    header = [_plain(name) for name in names]
    for name in layout:
        if (count := header.count(_plain(name))) != 1:
            raise ValueError(f"{path}, line {start}: {count} columns are named {name}")
    columns = {name: header.index(_plain(name)) for name in layout}
    for line, fields in records:
        if not any(field.strip() for field in fields):
            continue
        if len(fields) <= max(columns.values()) or any(field.strip() for field in fields[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: {len(fields)} fields, but the header has {len(header)}. "
                "A text that holds a separator or a line break needs a quoted CSV, or JSON Lines"
            )
        yield Row(line, {name: fields[column].strip() for name, column in columns.items()})


def _records(path: Path, start: int, separator: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(read_lines(path), start - 1, None)
    if separator == "\t" and not quoted:  # as GLUE's, where a quotation mark is text and may never close
        for number, line in enumerate(lines, start):
            yield number, [_unquote(field) for field in line.rstrip("\n").split("\t")]
        return
    reader, number = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), start
    try:
        for fields in reader:
            yield number, fields
            number = start + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {number}: a stray quotation mark? ({error})") from error


def _unquote(field: str) -> str:
    """Undo a spreadsheet's quoting, which shows in its doubled marks."""
    match = _QUOTED.fullmatch(field) if '""' in field else None
    return match[1].replace('""', '"') if match else field


def _json_rows(path: Path, layouts: Layouts) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = {_plain(key): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError) as error:
            raise ValueError(f"{path}, line {number}: expected one JSON object on each line") from error
        if not (layout := _match(list(record), layouts)):
            raise ValueError(f"{path}, line {number}: {_wanted(layouts)}")
        layouts = [layout]
        values = {name: record[_plain(name)] for name in layout}
        yield Row(number, {name: "" if v is None else str(v).strip() for name, v in values.items()})
