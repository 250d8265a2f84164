"""Finding the files of a checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

PathLike = str | os.PathLike[str]

_FOR_DOWNLOADS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "token"
HUB_OPTIONS = *_FOR_DOWNLOADS, "subfolder", "use_auth_token", "resume_download", "trust_remote_code"


def without_hub_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """They say how to fetch a model, and one is a secret, so none may become a field of its config."""
    return {name: value for name, value in fields.items() if name not in HUB_OPTIONS}


def find_file(checkpoint: PathLike, /, *names: str, **hub: Any) -> Path | None:
    """The first of `names` that a folder, or a repository on Hugging Face, holds. Of `hub`, only
    `HUB_OPTIONS` are read."""
    folder, text, subfolder = Path(checkpoint), os.fspath(checkpoint), hub.get("subfolder") or ""
    if folder.is_dir():
        return next((path for name in names if (path := folder / subfolder / name).is_file()), None)
    if folder.exists() or folder.is_absolute() or text.startswith(".") or len(folder.parts) > 2:
        raise FileNotFoundError(f"{checkpoint}: no such folder")
    options = {"token": hub.get("use_auth_token"), "_raise_exceptions_for_missing_entries": False}
    options |= {name: hub[name] for name in _FOR_DOWNLOADS if hub.get(name) is not None}
    for name in names:
        if found := cached_file(text, name, subfolder=subfolder, **options):
            return Path(found)
    return None


def require_file(checkpoint: PathLike, /, *names: str, **hub: Any) -> Path:
    """As `find_file`. `checkpoint` may also be the file itself."""
    if Path(checkpoint).is_file():
        return Path(checkpoint)
    if (found := find_file(checkpoint, *names, **hub)) is None:
        raise FileNotFoundError(f"{checkpoint} holds no {' or '.join(names)}")
    return found
