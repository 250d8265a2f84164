"""Checkpoints: written whole or not at all, and refused for inference if they leave weights random."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

STAGE_PREFIX = ".writing-"

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@contextmanager
def staged_folder(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """A place to write files, which move into `folder` only once all of them are written."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGE_PREFIX, dir=folder) as stage:
        try:
            yield Path(stage)
        except SafetensorError as error:  # its form of a full disk
            raise OSError(f"{folder}: {error}") from error
        written = {path.name for path in Path(stage).iterdir()}
        for name in written:
            os.replace(Path(stage, name), folder / name)
    if any(map(_WEIGHT_FILE.fullmatch, written)):  # weights that were sharded otherwise would shadow these
        for path in folder.iterdir():
            if _WEIGHT_FILE.fullmatch(path.name) and path.name not in written:
                path.unlink()


def check_source(name: str | os.PathLike[str]) -> None:
    """Refuse a path that is no folder, which transformers would take for a misspelt Hugging Face name."""
    if not os.path.isdir(name) and (os.path.exists(name) or os.fspath(name).startswith((".", "/", "~"))):
        raise FileNotFoundError(f"{name}: no such folder")


@contextmanager
def loading(name: str | os.PathLike[str], part: str) -> Iterator[None]:
    """Names the checkpoint: on a damaged one, transformers raises errors of a dozen kinds."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        reason = f"{error} is unknown or missing" if isinstance(error, KeyError) else str(error)
        if "ignore_mismatched_sizes" in reason:  # which points to a report that the commands do not print
            reason = "their shapes are not those of its config"
        raise ValueError(f"{name}: its {part} cannot be loaded ({reason:.400})") from error


def load_complete(
    model_class: Any, name: str | os.PathLike[str], may_lack: tuple[str, ...] = (), **options: Any
) -> Any:
    """`model_class.from_pretrained`, refusing a checkpoint that lacks weights outside these prefixes."""
    with loading(name, "weights"):
        model, report = model_class.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(may_lack)):
        listed = ", ".join(missing[:4]) + (f" and {len(missing) - 4} more" if len(missing) > 4 else "")
        raise ValueError(f"{name} is no complete {model_class.__name__}: it would leave {listed} random")
    return model
