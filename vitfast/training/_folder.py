"""A run's folder: who may write to it, and the record of how its model was made.

One run at a time holds the lock, which is the operating system's and so ends with its process.
"""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

import vitfast
from vitfast.io import MODEL_FILES, check_vacant, read_json, staged_folder, write_json
from vitfast.training._checkpoint import checkpoints
from vitfast.training._run import Run

METRICS_NAME, RECORD_NAME = "metrics.json", "vitfast_run.json"

_LOCK_NAME = ".training.lock"
_FORMAT, _VERSION = "vitfast-run", 1


def check_out(out: str | os.PathLike[str], resume: bool) -> None:
    """For a command to refuse at once, before it loads models and data. It creates nothing."""
    if Path(out, _LOCK_NAME).exists():
        _acquire(Path(out)).release()
    _check_contents(Path(out), resume)


@contextmanager
def claimed(run: Run) -> Iterator[None]:
    """Rank 0 holds the folder for all ranks, and all of them are refused together."""
    with ExitStack() as stack:
        refusals = []
        if run.settings.out is not None and run.rank == 0:
            try:
                check_out(out := Path(run.settings.out), run.settings.resume)
                stack.callback(_acquire(out).release)
                _check_contents(out, run.settings.resume)  # another run may have ended since
            except ValueError as error:
                refusals.append(str(error))
        if refusals := run.gather(refusals):
            raise ValueError(refusals[0])
        yield


def record_launch(out: Path, run: Run, recipe: Mapping[str, object]) -> None:
    """Add this launch to those that led to the checkpoint that it goes on from."""
    earlier = []
    if run.step and (path := out / RECORD_NAME).exists():
        record = read_json(path)
        if (record.get("format"), record.get("version")) != (_FORMAT, _VERSION) or not isinstance(
            earlier := record.get("launches"), list
        ):
            raise ValueError(f"{path} is not version {_VERSION} of the {_FORMAT} format: move it away")
    settings = {field.name: getattr(run.settings, field.name) for field in dataclasses.fields(run.settings)}
    launch = {"vitfast": vitfast.__version__, "command": settings.pop("command"), "first_step": run.step}
    used = {"steps": run.steps, "warmup": run.warmup_steps, "device": run.device, "ranks": run.ranks}
    del settings["epochs"]  # `steps` has the length, however it was given
    launch |= {"settings": json.loads(json.dumps(settings | used, default=str)), "recipe": recipe}
    with staged_folder(out) as stage:
        write_json(
            stage / RECORD_NAME, {"format": _FORMAT, "version": _VERSION, "launches": [*earlier, launch]}
        )


def _check_contents(out: Path, resume: bool) -> None:
    """A model is a run's own only beside a checkpoint, which is why the checkpoint is written first."""
    if not checkpoints(out):
        only_evaluated = resume and (out / RECORD_NAME).exists()
        check_vacant(out, *MODEL_FILES, *(() if only_evaluated else [METRICS_NAME]))
    elif not resume:
        raise ValueError(f"{out} already holds a run: add --resume, or choose another --out")


def _acquire(out: Path) -> FileLock:
    lock = FileLock(out / _LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another run is writing to {out}: wait for it, or choose another --out") from None
    return lock
