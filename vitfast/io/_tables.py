"""Tables of text with named columns: TSV, CSV, JSON Lines or a JSON array, in UTF-8, read a row at a time."""

import csv
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from vitfast.io._json import numbered_items
from vitfast.io._text import open_text, parse_json, read_lines, whole_characters
from vitfast.io._writing import result_file

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 20  # lines; a title or notes may come first
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

Layouts = Sequence[Sequence[str]]
Records = Iterator[tuple[int, list[str]]]  # each after its first line's number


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
        return _rows(path, itertools.chain([(0, list(header))], _tab_records(path, 1)), layouts[0])
    with open_text(path) as file:
        opening = file.read(2**16).lstrip()
    if re.match(r"\[\s*[{\]]", opening):
        return _json_rows(path, numbered_items(path), layouts)
    lines = enumerate(read_lines(path), 1)
    if opening.startswith("{"):
        items = ((n, parse_json(line, f"{path}, line {n}")) for n, line in lines if line.strip())
        return _json_rows(path, items, layouts)
    separators = _SEPARATORS if path.suffix.lower() != ".csv" else f",{_SEPARATORS}"  # for a lone column
    for (number, line), separator in itertools.product(itertools.islice(lines, _HEADER_WITHIN), separators):
        if layout := _match([_plain(name) for name in line.split(separator)], layouts):
            bare = separator == "\t" and '"' not in line
            return _rows(
                path, _tab_records(path, number) if bare else _quoted(path, number, separator), layout
            )
    first = opening.partition("\n")[0]
    raise NoHeaderError(f"{path}: {_wanted(layouts)}, but it begins {first[:80]!r}")


def write_csv(path: str | os.PathLike[str], rows: Iterable[Iterable[object]], separator: str = ",") -> None:
    """Written whole or not at all. A text that a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    with result_file(path) as whole, whole.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows(map(inert, row) for row in rows)


@functools.lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _match(names: Sequence[str], layouts: Layouts) -> Sequence[str] | None:
    return next((layout for layout in layouts if all(_plain(name) in names for name in layout)), None)


def _wanted(layouts: Layouts) -> str:
    return "expected the columns " + " or ".join(f"({', '.join(layout)})" for layout in layouts)


def _rows(path: Path, records: Records, layout: Sequence[str]) -> Iterator[Row]:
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
                "A text that holds a separator or a line break needs quotation marks"
            )
        yield Row(line, {name: fields[column].strip() for name, column in columns.items()})


def _tab_records(path: Path, start: int) -> Records:
    """A quotation mark is text, as in GLUE's files, unless the rows fit the header only if it quotes."""
    with suppress(ValueError):
        if not _equally_wide(_bare(path, start)) and _equally_wide(_quoted(path, start, "\t")):
            return _quoted(path, start, "\t")
    return ((number, list(map(_unquote, fields))) for number, fields in _bare(path, start))


def _equally_wide(records: Records) -> bool:
    return len({len(fields) for _, fields in records if any(map(str.strip, fields))}) == 1


def _bare(path: Path, start: int) -> Records:
    lines = itertools.islice(read_lines(path), start - 1, None)
    return enumerate((line.rstrip("\n").split("\t") for line in lines), start)


def _quoted(path: Path, start: int, separator: str) -> Records:
    lines = itertools.islice(read_lines(path), start - 1, None)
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


def _json_rows(path: Path, items: Iterable[tuple[int, Any]], layouts: Layouts) -> Iterator[Row]:
    for number, item in items:
        record = {_plain(key): value for key, value in item.items()} if isinstance(item, dict) else {}
        if not (layout := _match(list(record), layouts)):
            raise NoHeaderError(f"{path}, line {number}: {_wanted(layouts)}")
        layouts, values = [layout], {}
        for name in layout:
            if isinstance(value := record[_plain(name)], (list, dict)):
                raise ValueError(f"{path}, line {number}: {name} holds a list or an object, not one value")
            values[name] = "" if value is None else whole_characters(str(value)).strip()
        yield Row(number, values)
