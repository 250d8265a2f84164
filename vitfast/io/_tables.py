"""Tables of text with named columns: TSV, CSV, JSON Lines or a JSON array, in UTF-8, read a row at a time."""

import csv
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vitfast.io._json import json_items
from vitfast.io._text import LONGEST_LINE, open_text, parse_json, read_lines, whole_characters
from vitfast.io._writing import result_file

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 20  # lines; a title or notes may come first
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

Layouts = Sequence[Sequence[str]]
Records = Iterator[tuple[int, list[str]]]  # each after its first line's number; a blank line has no fields


class NoHeaderError(ValueError):
    """No line near the top names the wanted columns."""


class Row(NamedTuple):
    line: int  # or, in a JSON list, the item's number
    values: dict[str, str]  # by the layout's names, in its order; stripped
    key: str | None = None
    unit: str = "line"

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"


def read_table(
    path: str | os.PathLike[str], *layouts: Sequence[str], header: Sequence[str] = (), key: str = ""
) -> Iterator[Row]:
    """The rows of a table, in the columns of the first of `layouts` that its header has.

    The header settles the separator. Names match whatever their case, spaces and punctuation.

    Args:
        header: the names of all columns, for a TSV that has no header.
        key: the column that identifies a row. If the table lacks it, a row is known by its position,
            and so an empty line that may or may not be a row is refused.
    """
    path = Path(path)
    if header:
        return _rows(path, itertools.chain([(0, list(header))], _tab_records(path, 1)), layouts[0], key)
    with open_text(path) as file:
        opening = file.read(2**16).lstrip()
    if re.match(r"\[\s*[{\]]", opening):
        return _json_rows(path, enumerate(json_items(path), 1), layouts, key, "item")
    lines = enumerate(read_lines(path), 1)
    if opening.startswith("{"):
        items = ((n, parse_json(line, f"{path}, line {n}")) for n, line in lines if line.strip())
        return _json_rows(path, items, layouts, key, "line")
    separators = _SEPARATORS if path.suffix.lower() != ".csv" else f",{_SEPARATORS}"  # for a lone column
    for (number, line), separator in itertools.product(itertools.islice(lines, _HEADER_WITHIN), separators):
        if layout := _match([_plain(name) for name in line.split(separator)], layouts):
            bare = separator == "\t" and '"' not in line
            records = _tab_records(path, number) if bare else _quoted(path, number, separator)
            return _rows(path, records, layout, key)
    first = opening.partition("\n")[0]
    raise NoHeaderError(f"{path}: {_wanted(layouts)}, but it begins {first[:80]!r}")


def write_csv(path: str | os.PathLike[str], rows: Iterable[Iterable[object]], separator: str = ",") -> None:
    """Written whole or not at all. A text that a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: object) -> object:
        runs = (
            isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(cell)
        )
        return f"'{cell}" if runs else cell

    with result_file(path) as whole, whole.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows(map(inert, row) for row in rows)


@functools.lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _match(names: Sequence[str], layouts: Layouts) -> Sequence[str] | None:
    return next((layout for layout in layouts if all(_plain(name) in names for name in layout)), None)


def _wanted(layouts: Layouts) -> str:
    return "expected the columns " + " or ".join(f"({', '.join(layout)})" for layout in layouts)


def _rows(path: Path, records: Records, layout: Sequence[str], key: str) -> Iterator[Row]:
    start, names = next(records)
    header = [_plain(name) for name in names]
    for name in layout:
        if (count := header.count(_plain(name))) != 1:
            raise ValueError(f"{path}, line {start}: {count} columns are named {name}")
    columns = {name: header.index(_plain(name)) for name in layout}
    key_column = header.index(key) if key and key in header else None
    needed, doubtful = max(*columns.values(), key_column or 0) + 1, 0
    for line, fields in records:
        if not any(field.strip() for field in fields) and not len(fields) == len(header) == 1:  # that is ""
            if key and key_column is None and max(len(fields), 1) >= len(header):
                doubtful = doubtful or line
            continue
        if doubtful:
            raise ValueError(
                f"{path}, line {doubtful} is empty, and may be a row or a gap: delete it, give the table "
                f'a column named {key} or, in a table of one column, write "" for an empty text'
            )
        if len(fields) < needed or any(field.strip() for field in fields[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: {len(fields)} fields, but the header has {len(header)}. "
                "A text that holds a separator or a line break needs quotation marks"
            )
        values = {name: fields[column].strip() for name, column in columns.items()}
        yield Row(line, values, None if key_column is None else fields[key_column].strip())


def _tab_records(path: Path, start: int) -> Records:
    """A quotation mark is text, as in GLUE's files, unless the rows fit the header only if it quotes."""
    widths, quoted_widths = _widths(_bare(path, start)), None
    if len(widths) > 1 or widths == {1}:
        with suppress(ValueError):
            quoted_widths = _widths(_quoted(path, start, "\t"))
    if widths == quoted_widths == {1}:  # no tab tells where a row ends
        for line, fields in _quoted(path, start, "\t"):
            if fields and "\n" in fields[0]:
                raise ValueError(
                    f"{path}, line {line}: its quotation mark may be text, or may join it to the next line. "
                    "Add a column, such as index, or save the table as CSV"
                )
    elif quoted_widths and len(quoted_widths) == 1:
        return _quoted(path, start, "\t")
    return ((number, list(map(_unquote, fields))) for number, fields in _bare(path, start))


def _widths(records: Records) -> set[int]:
    return {len(fields) for _, fields in records if any(map(str.strip, fields))}


def _bare(path: Path, start: int) -> Records:
    lines = itertools.islice(read_lines(path), start - 1, None)
    return enumerate((line.rstrip("\n").split("\t") if line.strip(" \n") else [] for line in lines), start)


def _quoted(path: Path, start: int, separator: str) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))  # the module has one for all its readers
    last, number = "", start
    lines = (last := line for line in itertools.islice(read_lines(path), start - 1, None))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for fields in reader:
            yield number, fields if last.strip(" \n") else []
            number = start + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {number}: a stray quotation mark? ({error})") from error


def _unquote(field: str) -> str:
    """Undo a spreadsheet's quoting, which shows in its doubled marks."""
    match = _QUOTED.fullmatch(field) if '""' in field else None
    return match[1].replace('""', '"') if match else field


def _json_rows(
    path: Path, items: Iterable[tuple[int, object]], layouts: Layouts, key: str, unit: str
) -> Iterator[Row]:
    for number, item in items:
        record = {_plain(name): value for name, value in item.items()} if isinstance(item, dict) else {}
        if not (layout := _match(list(record), layouts)):
            raise NoHeaderError(f"{path}, {unit} {number}: {_wanted(layouts)}")
        layouts = [layout]
        if nested := [name for name in layout if isinstance(record[_plain(name)], (list, dict))]:
            raise ValueError(f"{path}, {unit} {number}: {nested[0]} holds a list or an object, not one value")
        values = {name: _as_text(record[_plain(name)]) for name in layout}
        yield Row(number, values, _as_text(record[key]) if key and key in record else None, unit)


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return whole_characters(value).strip()
    return "" if value is None else json.dumps(value)
