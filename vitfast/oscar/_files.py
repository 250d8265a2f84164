"""Finding the files of a checkpoint."""

import os
from pathlib import Path

from transformers.utils import cached_file

PathLike = str | os.PathLike[str]


def find_file(checkpoint: PathLike, *names: str, cache_dir: PathLike | None = None) -> Path | None:
    """The first of `names` that a folder, or a repository on Hugging Face, holds."""
    folder, text = Path(checkpoint), os.fspath(checkpoint)
    if folder.is_dir():
        return next((folder / name for name in names if (folder / name).is_file()), None)
    if folder.exists() or folder.is_absolute() or text.startswith(".") or len(folder.parts) > 2:
        raise FileNotFoundError(f"{checkpoint}: no such folder")
    for name in names:
        if found := cached_file(text, name, cache_dir=cache_dir, _raise_exceptions_for_missing_entries=False):
            return Path(found)
    return None


def require_file(checkpoint: PathLike, *names: str, cache_dir: PathLike | None = None) -> Path:
    """As `find_file`. `checkpoint` may also be the file itself."""
    if Path(checkpoint).is_file():
        return Path(checkpoint)
    if (found := find_file(checkpoint, *names, cache_dir=cache_dir)) is None:
        raise FileNotFoundError(f"{checkpoint} holds no {' or '.join(names)}")
    return found
