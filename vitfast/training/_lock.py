"""One run at a time in a folder. The lock is the operating system's, so it ends with its process."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vitfast.training._run import Run

_NAME = ".training.lock"


def check_free(out: str | os.PathLike[str]) -> None:
    """For a command to refuse at once, before it loads models and data. It creates nothing."""
    if Path(out, _NAME).exists():
        _acquire(out).release()


@contextmanager
def claimed(run: Run) -> Iterator[None]:
    """Rank 0 holds the folder for all ranks, and all of them are refused together."""
    with ExitStack() as stack:
        refusals = []
        if run.settings.out is not None and run.rank == 0:
            try:
                stack.callback(_acquire(run.settings.out).release)
            except ValueError as error:
                refusals.append(str(error))
        if refusals := run.gather(refusals):
            raise ValueError(refusals[0])
        yield


def _acquire(out: str | os.PathLike[str]) -> FileLock:
    lock = FileLock(Path(out, _NAME))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another run is writing to {out}: wait for it, or choose another --out") from None
    return lock
