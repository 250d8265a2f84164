"""scene_graph_benchmark's data sets: a yaml that names TSV files of pictures, sizes and labels."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vitfast.io import TsvFile, file_named_in, parse_json, picture_size, read_lines, read_settings
from vitfast.vinvl._pictures import TsvPicture, open_picture


def is_dataset(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml") and os.path.isfile(path)


class Dataset:
    """The files agree row by row. `linelist` chooses among the rows, and may repeat one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, fields = Path(path), read_settings(path, "yaml", convert=False)
        fields = fields if isinstance(fields, dict) else {}
        self._names = {key.lower(): name for key, name in fields.items() if name not in ("", "null", "~")}
        self._pictures = self._table("img")
        self._keys = list(self._pictures.keys())
        self.rows = list(self._listed_rows() if "linelist" in self._names else range(len(self._keys)))
        if not self.rows:
            raise ValueError(f"{path} holds no pictures")

    def pictures(self) -> Iterator[tuple[str, TsvPicture]]:
        return ((self._keys[row], TsvPicture(self._pictures, row)) for row in self.rows)

    def annotated(self) -> Iterator[tuple[TsvPicture, tuple[int, int], list[Any], str]]:
        """Each picture with its (width, height), its objects, and where those are."""
        labels, sizes = self._table("label"), self._table("hw") if "hw" in self._names else None
        for row in self.rows:
            picture, where = TsvPicture(self._pictures, row), labels.where(row)
            record = parse_json("".join(self._values(labels, row)[:1]), where)
            if not isinstance(objects := record.get("objects") if isinstance(record, dict) else record, list):
                raise ValueError(f"{where}: expected a list of objects")
            size = picture_size(self._values(sizes, row), sizes.where(row)) if sizes else None
            yield picture, size or open_picture(picture).size, objects, where

    def _values(self, table: TsvFile, row: int) -> list[str]:
        key, *values = table[row] if row < len(table) else [""]
        if row >= len(table) or key != self._keys[row]:
            raise ValueError(f"{table.where(row)}: expected the key {self._keys[row]!r}, as its picture has")
        return values

    def _listed_rows(self) -> Iterator[int]:
        for number, line in enumerate(read_lines(path := self._file("linelist")), 1):
            for text in line.split()[:1]:
                if not (text.isdecimal() and len(text) < 20 and int(text) < len(self._keys)):
                    raise ValueError(f"{path}, line {number}: expected a row from 0 to {len(self._keys) - 1}")
                yield int(text)

    def _table(self, field: str) -> TsvFile:
        return TsvFile(self._file(field))

    def _file(self, field: str) -> Path:
        if not isinstance(name := self._names.get(field), str):
            raise ValueError(f"{self.path}: expected a data set's yaml, whose {field} names a TSV file")
        return file_named_in(self.path, field, name)
