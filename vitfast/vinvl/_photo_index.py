"""Searching a folder of pictures by text: CLIP or SigLIP finds a shortlist, which OSCAR+ may rank again."""

import hashlib
import itertools
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from vitfast.io import BATCH, COUNT, WHITE, open_image, pictures_in
from vitfast.training import fingerprint
from vitfast.vinvl._photo_store import Store, open_store
from vitfast.vinvl._photos import Matcher, checked_texts
from vitfast.vinvl._regions import Regions, from_fields, to_fields
from vitfast.vinvl._towers import Towers

_JPEG = b"\xff\xd8"  # which has 8 bits, so `white` does not change it
_READERS = 4


class Hit(NamedTuple):
    """A picture that a search found.

    Args:
        image: its path, which begins with the folder's.
        score: the cosine of its vector and the text's, or after a `Matcher` the probability of a match.
    """

    image: Path
    score: float


class Update(NamedTuple):
    embedded: int
    forgotten: int
    unreadable: int


class PhotoIndex:
    """The pictures of a folder, at any depth, to be searched by text. Each is embedded once, and kept.

    Args:
        folder: of pictures. Nothing is written into it.
        encoder: a CLIP or SigLIP, as a folder or a Hugging Face name.
        index: the folder that keeps the vectors. By default, each folder and encoder has one in the cache.
        device: by default a GPU if there is one.
        dtype: of the encoder's weights.
        precision: as for `vitfast.freeze`.
        batch_size: the most pictures in one pass.
        white: the value of white in pictures of 16 bits or more, such as 4095.

    Attributes:
        folder, index: as above.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        encoder: str | os.PathLike[str] = "google/siglip-base-patch16-224",
        index: str | os.PathLike[str] | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        precision: str | None = None,
        batch_size: int | None = None,
        white: float | None = None,
    ) -> None:
        if not os.path.isdir(folder):
            raise FileNotFoundError(f"{folder}: no such folder")
        if index is not None and os.path.exists(index) and not os.path.isdir(index):
            raise ValueError(f"{index} is a file, but an index is a folder")
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        usual = 8 if device.type == "cpu" else 64
        self._batch_size = usual if batch_size is None else BATCH.check("batch_size", batch_size)
        self._white = None if white is None else float(WHITE.check("white", white))
        self.folder, self._encoder, self._is_current = Path(folder), os.fspath(encoder), False
        self._towers = Towers(encoder, device, dtype, precision)
        name = fingerprint(str(self.folder.resolve()), self._towers.identity).partition(":")[2]
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.index = Path(cache, "vitfast", "photos", name) if index is None else Path(index)

    def update(self, report: Callable[[str], object] = warnings.warn) -> Update:
        """Embed the pictures that are new or changed, and forget those that are gone.

        Args:
            report: is told of each picture that cannot be read, which the next update tries again.

        Returns:
            How many were `embedded`, `forgotten` and `unreadable`.
        """
        embedded = unreadable = 0
        with self._store() as store:
            forgotten = store.keep_only(self._listing())
            count, missing = store.missing()
            with _progress(count, "embedding") as progress:
                for batch in self._read(store, missing):
                    files, pixels = [], {}
                    for path, stamp, content, result in batch:
                        if isinstance(result, str):
                            report(result)
                            unreadable += 1
                            continue
                        files.append((path, stamp, content))
                        if result is not None and store.row_of(content) is None:
                            pixels[content] = result
                    vectors = self._towers.pictures(list(pixels.values())) if pixels else torch.empty(0)
                    store.add(dict(zip(pixels, vectors, strict=True)), files)
                    embedded += len(pixels)
                    progress.update(len(batch))
            store.release()
        self._is_current = True
        return Update(embedded, forgotten, unreadable)

    def search(
        self, text: str, top: int = 10, matcher: Matcher | None = None, shortlist: int | None = None
    ) -> list[Hit]:
        """The pictures that suit a text, best first. The first search calls `update`, unless you have.

        Args:
            text: what to look for.
            top: the most pictures to return.
            matcher: ranks the shortlist again. Regions are computed for those pictures alone, and kept.
            shortlist: how many pictures the matcher ranks. By default 20, or `top` if that is more.
        """
        checked_texts("text", [text])
        count = COUNT.check("top", top)
        if matcher is not None:
            count = max(20, top) if shortlist is None else COUNT.check("shortlist", shortlist)
        elif shortlist is not None:
            raise ValueError("shortlist is for a matcher to rank again, and there is none")
        if not self._is_current:
            self.update()
        query = self._towers.text(text)
        with self._store() as store:
            found = store.nearest(query, count)
            if matcher is None:
                return [Hit(self.folder / path, score) for path, _, score in found]
            hits = [
                Hit(self.folder / path, matcher(regions, text)[0].score)
                for (path, _, _), regions in zip(found, self._regions(store, matcher, found), strict=True)
            ]
        return sorted(hits, key=lambda hit: -hit.score)[:top]

    def _store(self) -> AbstractContextManager[Store]:
        towers = self._towers
        return open_store(self.index, self.folder.resolve(), self._encoder, towers.identity, towers.width)

    def _listing(self) -> Iterator[tuple[str, str]]:
        root = os.path.join(self.folder, "")
        if not (paths := pictures_in(root)):  # as on a disk that is not mounted, so nothing is forgotten
            raise ValueError(f"{self.folder}: this folder holds no pictures")
        return ((path.removeprefix(root), self._stamp(path)) for path in paths)

    def _stamp(self, path: str | Path) -> str:
        """A tool may keep a file's size and set its time back, but it cannot set the time of change."""
        try:
            status = os.stat(path)
        except OSError:
            return ""
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {self._white}"

    def _read(
        self, store: Store, files: Iterator[tuple[str, str]]
    ) -> Iterator[list[tuple[str, str, str, Tensor | str | None]]]:
        """Batches of path, stamp, content and pixels. In place of pixels: None for content that is known, or
        why the file is unreadable. Threads read one batch ahead."""
        pool = ThreadPoolExecutor(_READERS)

        def request() -> list[tuple[str, str, str, Callable[[], Tensor | str | None]]]:
            batch = list(itertools.islice(files, self._batch_size))
            contents = pool.map(self._content, (self.folder / path for path, _ in batch))
            return [
                (*file, content, pool.submit(self._pixels, *file, store.row_of(content) is None).result)
                for file, content in zip(batch, contents, strict=True)
            ]

        try:
            coming = request()
            while coming:
                batch, coming = coming, request()
                yield [(path, stamp, content, result()) for path, stamp, content, result in batch]
        finally:
            pool.shutdown(cancel_futures=True)

    def _content(self, path: Path) -> str:
        """A file that cannot be read is like no other, so it is opened, and reported then."""
        try:
            with path.open("rb") as file:
                white = None if file.read(len(_JPEG)) == _JPEG else self._white
                file.seek(0)
                return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {white}"
        except OSError:
            return uuid.uuid4().hex

    def _pixels(self, name: str, stamp: str, is_new: bool) -> Tensor | str | None:
        path = self.folder / name
        try:
            pixels = self._towers.prepare(open_image(path, self._white), path) if is_new else None
        except ValueError as error:
            return str(error)
        return pixels if self._stamp(path) == stamp else f"{path} changed while the folder was being indexed"

    def _regions(
        self, store: Store, matcher: Matcher, found: Sequence[tuple[str, int, float]]
    ) -> Iterable[Regions]:
        extractor = matcher.extractor
        detector = extractor.digest()
        lacking = {row: path for path, row, _ in found if store.regions(row, detector) is None}
        results = extractor.stream(self.folder / path for path in lacking.values())
        with _progress(len(lacking), "detecting") as progress:
            for (row, path), regions in zip(lacking.items(), results, strict=True):
                if isinstance(regions, ValueError):
                    raise regions
                if self._stamp(self.folder / path) != store.stamp_of(path):
                    raise ValueError(f"{self.folder / path} has changed since the index was last updated")
                labels, _, features = to_fields(regions)
                store.keep_regions(row, detector, labels, features)
                progress.update()
        return (from_fields(*store.regions(row, detector) or ()) for _, row, _ in found)


def _progress(total: int, work: str) -> tqdm:
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(desc=work, total=total, unit="picture", mininterval=interval, disable=not total)
