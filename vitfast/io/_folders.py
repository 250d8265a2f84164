"""Finding files: in a folder at any depth, or by the name that a yaml gives."""

import os
import warnings
from collections import deque
from collections.abc import Container
from pathlib import Path

_LITTER = {  # folders in which a NAS, an archiver or a system keeps thumbnails, copies and deleted files
    *("@eadir", "@recycle", "@recently-snapshot", "#recycle", "#snapshot", "__macosx"),
    *("$recycle.bin", "system volume information", "lost+found"),
}


def is_hidden(name: str) -> bool:
    return name[0] == "." or name.lower() in _LITTER


def files_in(folder: str | os.PathLike[str], suffixes: Container[str]) -> list[str]:
    """The files that are not hidden, in order of name. A linked folder is followed, unless it leads back.

    They come as strings, since a data set has millions of pictures, and a Path takes ten times as long.
    """
    found, seen, root = [], set(), Path(folder).resolve()
    waiting = deque([os.fspath(folder)])
    while waiting:
        real = Path(parent := waiting.popleft()).resolve()
        if real in seen or real in root.parents:
            continue
        seen.add(real)
        for entry in _entries(parent):
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                # Links go last, so that a folder which can be reached in two ways keeps its own name.
                (waiting.append if entry.is_symlink() else waiting.appendleft)(entry.path)
            elif os.path.splitext(entry.name)[1].lower() in suffixes and os.path.isfile(entry):
                found.append(entry.path)
            elif entry.is_symlink() and not os.path.exists(entry):
                warnings.warn(f"{entry.path} is passed over: the link leads nowhere", stacklevel=2)
    return sorted(found, key=lambda path: path.split(os.sep))


def file_named_in(yaml: Path, field: str, name: object) -> Path:
    """Oscar's yamls name a file from the working directory, or from their own folder."""
    found = [path for path in (Path(str(name)), yaml.parent / str(name)) if path.is_file()]
    if not found:
        raise FileNotFoundError(f"{yaml}: its {field} file, {name}, does not exist")
    if not found[0].samefile(found[-1]):
        raise ValueError(
            f"{yaml}: its {field} file may be {found[0].absolute()} or {found[1]}. "
            "Write its whole path there, or run the command from another folder"
        )
    return found[0]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return sorted((entry for entry in os.scandir(folder) if not is_hidden(entry.name)), key=os.fspath)
    except PermissionError:
        warnings.warn(f"{folder} is passed over: it may not be read", stacklevel=3)
        return []
