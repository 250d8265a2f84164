"""A photo index on disk: a matrix of vectors, which a query maps whole, and a database that names its rows.

A row belongs to a picture's content, so a file that is moved, copied or touched keeps it. A vector is on the
disk before the database refers to it, and only a free row is written. So a kill does no harm.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

VERSION = 1

_APPLICATION = int.from_bytes(b"vfpi")
_DATABASE, _MATRIX, _LOCK = "index.sqlite", "vectors.f32", ".index.lock"
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {VERSION};
    CREATE TABLE about (folder BLOB, encoder TEXT, identity TEXT, width INTEGER);
    CREATE TABLE vectors (row INTEGER PRIMARY KEY, content TEXT UNIQUE);
    CREATE TABLE files (path BLOB PRIMARY KEY, stamp TEXT, row INTEGER) WITHOUT ROWID;
    CREATE INDEX files_by_row ON files (row);
    CREATE TABLE regions (row INTEGER, detector TEXT, labels TEXT, features TEXT, UNIQUE (row, detector));
"""


class Store:
    """Paths are relative to the pictures' folder. They are kept as bytes, since a name need not be UTF-8."""

    def __init__(self, database: sqlite3.Connection, matrix: Path, width: int) -> None:
        self._database, self._matrix, self._width = database, matrix, width

    def keep_only(self, files: Iterable[tuple[str, str]]) -> int:
        """Forget all but these paths with these stamps. Returns how many paths are gone."""
        with self._database as database:
            database.execute("CREATE TEMP TABLE listed (path BLOB PRIMARY KEY, stamp TEXT) WITHOUT ROWID")
            database.executemany("INSERT INTO listed VALUES (?, ?)", ((os.fsencode(p), s) for p, s in files))
            gone = database.execute("DELETE FROM files WHERE path NOT IN (SELECT path FROM listed)").rowcount
            database.execute(
                "DELETE FROM files WHERE stamp != (SELECT stamp FROM listed WHERE path = files.path)"
            )
            database.execute("DELETE FROM listed WHERE path IN (SELECT path FROM files)")
        return gone

    def missing(self) -> tuple[int, Iterator[tuple[str, str]]]:
        """How many of the listed files have no vector, and the path and stamp of each."""
        (count,) = self._database.execute("SELECT count(*) FROM listed").fetchone()
        return count, ((os.fsdecode(p), s) for p, s in self._database.execute("SELECT * FROM listed"))

    def row_of(self, content: str) -> int | None:
        found = self._database.execute("SELECT row FROM vectors WHERE content = ?", [content]).fetchone()
        return found and found[0]

    def stamp_of(self, path: str) -> str:
        return self._database.execute(
            "SELECT stamp FROM files WHERE path = ?", [os.fsencode(path)]
        ).fetchone()[0]

    def add(self, vectors: dict[str, Tensor], files: Iterable[tuple[str, str, str]]) -> None:
        """Vectors by their content's digest, and each file's path, stamp and content. All or none."""
        with self._database as database, self._matrix.open("rb+") as matrix:
            for content, vector in vectors.items():
                free = database.execute("SELECT row FROM vectors WHERE content IS NULL LIMIT 1").fetchone()
                row = free[0] if free else self._rows()
                database.execute("REPLACE INTO vectors VALUES (?, ?)", (row, content))
                matrix.seek(4 * self._width * row)
                matrix.write(vector.numpy().astype("<f4").tobytes())
            matrix.flush()
            os.fsync(matrix.fileno())
            rows = [(os.fsencode(path), stamp, self.row_of(content)) for path, stamp, content in files]
            database.executemany("INSERT INTO files VALUES (?, ?, ?)", rows)

    def release(self) -> None:
        """Free the rows that no file has any more."""
        with self._database as database:
            unused = "row NOT IN (SELECT row FROM files)"
            database.execute(f"DELETE FROM regions WHERE {unused}")
            database.execute(f"UPDATE vectors SET content = NULL WHERE content IS NOT NULL AND {unused}")

    def nearest(self, query: Tensor, count: int) -> list[tuple[str, int, float]]:
        """The path, row and score of the best pictures."""
        if not (rows := self._rows()):
            return []
        matrix = torch.from_numpy(np.memmap(self._matrix, "<f4", "c", shape=(rows, self._width)))
        scores, found = (matrix @ query).numpy(), list[tuple[str, int, float]]()
        for row in map(int, np.argsort(-scores, kind="stable")):
            paths = self._database.execute("SELECT path FROM files WHERE row = ? ORDER BY path", [row])
            found += ((os.fsdecode(path), row, float(scores[row])) for (path,) in paths)
            if len(found) >= count:
                break
        return found[:count]

    def regions(self, row: int, detector: str) -> Sequence[str] | None:
        query = "SELECT labels, features FROM regions WHERE row = ? AND detector = ?"
        return self._database.execute(query, (row, detector)).fetchone()

    def keep_regions(self, row: int, detector: str, labels: str, features: str) -> None:
        with self._database as database:
            database.execute("REPLACE INTO regions VALUES (?, ?, ?, ?)", (row, detector, labels, features))

    def _rows(self) -> int:
        return self._database.execute("SELECT coalesce(max(row) + 1, 0) FROM vectors").fetchone()[0]


@contextmanager
def open_store(place: Path, folder: Path, encoder: str, identity: str, width: int) -> Iterator[Store]:
    """Made if need be, and held against other processes, which wait their turn."""
    place.mkdir(parents=True, exist_ok=True)
    matrix = place / _MATRIX
    if not (place / _DATABASE).exists() and matrix.exists():
        raise ValueError(
            f"{place} holds a {_MATRIX} but no {_DATABASE}: delete it, or choose another --index"
        )
    try:
        with FileLock(place / _LOCK), closing(sqlite3.connect(place / _DATABASE)) as database:
            if database.execute("PRAGMA page_count").fetchone() == (0,):
                database.executescript(_SCHEMA)
                with database:
                    about = os.fsencode(folder), ascii(encoder)[1:-1], identity, width
                    database.execute("INSERT INTO about VALUES (?, ?, ?, ?)", about)
            _claim(database, place, folder, identity)
            store = Store(database, matrix, width)
            if not matrix.exists():
                matrix.touch()
            if matrix.stat().st_size < 4 * width * store._rows():
                raise ValueError(f"{matrix} is cut short: delete {place}, to have it made again")
            yield store
    except sqlite3.OperationalError as error:  # such as a full disk
        raise OSError(f"{place / _DATABASE}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise ValueError(f"{place / _DATABASE} is damaged, or is no photo index ({error})") from error


def _claim(database: sqlite3.Connection, place: Path, folder: Path, identity: str) -> None:
    """An index follows a folder that has moved, but is not taken from one that is still there."""
    if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION,):
        raise ValueError(f"{place / _DATABASE} is no photo index: choose another --index")
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) != VERSION:
        raise ValueError(f"{place} has format version {version}; this vitfast reads {VERSION}")
    earlier, encoder, made_with = database.execute("SELECT folder, encoder, identity FROM about").fetchone()
    if made_with != identity:
        raise ValueError(
            f"{place} was made with another encoder, or other weights or precision ({encoder}): "
            "choose another --index"
        )
    if earlier != os.fsencode(folder):
        if os.path.isdir(earlier) and not folder.samefile(os.fsdecode(earlier)):
            raise ValueError(f"{place} is the index of {os.fsdecode(earlier)}: choose another --index")
        with database:
            database.execute("UPDATE about SET folder = ?", [os.fsencode(folder)])
