"""Results that survive a kill. Each process appends to a file of its own, and never changes what is there."""

import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vitfast.io import tsv_line


class Entry(NamedTuple):
    path: Path
    offset: int

    def fields(self) -> list[str]:
        with self.path.open("rb", buffering=2**20) as file:
            file.seek(self.offset)
            return file.readline().decode().rstrip("\n").split("\t")[2:]


class Journal:
    """A line is a checksum, the item's number and its fields. One that was cut short fails its checksum."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.entries = folder, dict[int, Entry]()
        self._own, self._read = folder / f"{uuid.uuid4().hex}.tsv", dict[Path, int]()

    def append(self, number: int, *fields: object) -> None:
        line = tsv_line([number, *fields])
        with self._own.open("ab") as file:
            offset = file.tell()
            file.write(b"%08x\t%b" % (zlib.crc32(line), line))
            self._read[self._own] = file.tell()
        self.entries[number] = Entry(self._own, offset)

    def refresh(self) -> None:
        """Take in what other processes have appended since the last time."""
        for path in sorted(self.folder.glob("*.tsv")):
            for offset, line in self._new_lines(path):
                checksum, _, rest = line.partition(b"\t")
                if checksum == b"%08x" % zlib.crc32(rest):
                    self.entries.setdefault(int(rest[: rest.index(b"\t")]), Entry(path, offset))

    def _new_lines(self, path: Path) -> Iterator[tuple[int, bytes]]:
        with path.open("rb", buffering=2**20) as file:
            offset = file.seek(self._read.get(path, 0), os.SEEK_SET)
            while (line := file.readline()).endswith(b"\n"):
                yield offset, line
                offset = self._read[path] = offset + len(line)
