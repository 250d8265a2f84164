"""Oscar's and VinVL's TSV files: no header, a key in column 0, and each row's byte offset in a .lineidx."""

import codecs
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from vitfast.io._writing import staged_folder

LONGEST_ROW = 2**28  # bytes; 100 regions take 1 MB

_LONGEST_KEY = 4096
_SAMPLES = 16  # rows whose offsets are checked at once; each other one is checked when it is read


class TsvFile:
    """Rows by number, read when asked for. It holds 8 bytes a row and no open file, so workers can share it.

    A missing .lineidx is built, and written if the folder allows. Empty lines are not rows.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._index = self.path.with_suffix(".lineidx")
        size = self.path.stat().st_size
        offsets = self._read_index() if self._index.exists() else self._build_index()
        self._bounds = np.append(offsets, size)
        self._check_index()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, row: int) -> list[str]:
        """The row's fields, without space around them."""
        with self.path.open("rb", buffering=0) as file:
            line = self._line(file, row)
        return [field.strip() for field in self._decode(line, row).split("\t")]

    def __iter__(self) -> Iterator[list[str]]:
        return (self[row] for row in range(len(self)))

    def keys(self) -> Iterator[str]:
        """Column 0 of every row, without reading the rest."""
        with self.path.open("rb", buffering=0) as file:
            for row in range(len(self)):
                key, tab, _ = self._line(file, row, _LONGEST_KEY).partition(b"\t")
                if not tab:
                    raise ValueError(f"{self.where(row)}: expected a key, a tab and the row's values")
                yield self._decode(key, row).strip()

    def where(self, row: int) -> str:
        """For messages, which count from 1."""
        return f"{self.path}, row {row + 1}"

    def _line(self, file: BinaryIO, row: int, most: int | None = None) -> bytes:
        if not 0 <= row < len(self):
            raise IndexError(f"{self.path} has {len(self)} rows, and so no row {row + 1}")
        start, end = self._bounds[row : row + 2].tolist()
        if most is None and end - start > LONGEST_ROW:
            raise ValueError(f"{self.where(row)}: over {LONGEST_ROW:,} bytes, or {self._index.name} is stale")
        file.seek(max(start - 1, 0))
        data = file.read((start > 0) + min(end - start, most or LONGEST_ROW))
        line = (data if start else data.removeprefix(codecs.BOM_UTF8)).strip(b"\r\n")
        cut = most is None and row + 1 < len(self) and not data.endswith(b"\n")
        if cut or (start and not data.startswith(b"\n")) or b"\n" in line.strip():
            raise self._stale(f"row {row + 1} is not where it says")
        return line

    def _decode(self, data: bytes, row: int) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.where(row)}: not UTF-8 text ({error.reason})") from error

    def _read_index(self) -> np.ndarray:
        try:
            with self._index.open(encoding="utf-8-sig") as file:
                return np.fromiter((int(line) for line in file if line.strip()), np.int64)
        except (ValueError, OverflowError) as error:
            raise self._stale("it holds something else than byte offsets") from error

    def _build_index(self) -> np.ndarray:
        offsets, position = array("q"), 0
        with self.path.open("rb", buffering=2**20) as file:
            while line := file.readline(LONGEST_ROW + 1):
                if len(line) > LONGEST_ROW:
                    raise ValueError(f"{self.where(len(offsets))}: over {LONGEST_ROW:,} bytes")
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    offsets.append(position)
                position += len(line)
        with suppress(OSError), staged_folder(self.path.parent) as stage:  # data sets are often read-only
            _write_index(stage / self._index.name, offsets)
        return np.array(offsets, np.int64)

    def _check_index(self) -> None:
        bounds = self._bounds
        if len(beyond := np.flatnonzero(bounds[:-1] >= bounds[-1])):
            raise self._stale(f"the file ends before row {beyond[0] + 1}, so it may have been cut short")
        if bounds[0] < 0 or (np.diff(bounds) <= 0).any():
            raise self._stale("its offsets do not rise")
        with self.path.open("rb", buffering=0) as file:
            if file.read(min(bounds[0], _LONGEST_KEY)).removeprefix(codecs.BOM_UTF8).strip():
                raise self._stale("it leaves out the first row")
            for row in np.linspace(0, len(self) - 1, min(len(self), _SAMPLES)).round():
                self._line(file, int(row))

    def _stale(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._index} does not fit {self.path.name}: {reason}. Delete it to have it rebuilt"
        )


def tsv_line(fields: Sequence[object]) -> bytes:
    """One row, with its line end. The format has no escapes, so a field that would need one is refused."""
    texts = [str(field) for field in fields]
    for text in texts:
        if "\t" in text or "\n" in text or "\r" in text:
            raise ValueError(f"a TSV field cannot hold a tab or a line break: {text[:80]!r}")
    return "\t".join(texts).encode() + b"\n"


def write_tsv(path: str | os.PathLike[str], rows: Iterable[Sequence[object]]) -> None:
    """Write the file and its .lineidx. A failure leaves earlier ones as they were."""
    path, offsets = Path(path), array("q")
    with staged_folder(path.parent) as stage:
        with (stage / path.name).open("wb") as file:
            for row in rows:
                offsets.append(file.tell())
                file.write(tsv_line(row))
        _write_index((stage / path.name).with_suffix(".lineidx"), offsets)


def _write_index(path: Path, offsets: Iterable[int]) -> None:
    with path.open("w", newline="\n") as file:
        file.writelines(f"{offset}\n" for offset in offsets)
