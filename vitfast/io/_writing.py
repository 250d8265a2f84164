"""Writing: whole or not at all, and never over a file that the user did not name."""

import fnmatch
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

STAGE_PREFIX = ".writing-"
MODEL_FILES = (  # weights in any framework's form, and what is saved beside them
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.onnx", "*.index.json"),
    *("config.json", "*_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "*.model", "fine-tuning.json", "vitfast_task.json"),
)

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def check_vacant(folder: str | os.PathLike[str], *patterns: str) -> None:
    """Refuse a folder that holds a name like one of these, in any letter case. It creates nothing."""
    if not os.path.exists(folder):
        return
    if not os.path.isdir(folder):
        raise ValueError(f"{folder} is a file, but a folder is needed")
    for name in sorted(os.listdir(folder)):
        if any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns):
            raise _occupied(folder, name)


@contextmanager
def staged_folder(folder: str | os.PathLike[str], *, replace: bool = True) -> Iterator[Path]:
    """A place to write files, which move into `folder` only once all of them are written.

    Args:
        replace: without it, nothing moves if one of the names is taken.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGE_PREFIX, dir=folder) as stage:
        try:
            yield Path(stage)
        except SafetensorError as error:  # its form of a full disk
            raise OSError(f"{folder}: {error}") from error
        written, present = set(os.listdir(stage)), set(os.listdir(folder))
        # Weights that were sharded otherwise would shadow the new ones.
        outdated = set(
            filter(_WEIGHT_FILE.fullmatch, present if any(map(_WEIGHT_FILE.fullmatch, written)) else ())
        )
        if not replace and (taken := outdated | {name for name in written if os.path.lexists(folder / name)}):
            raise _occupied(folder, min(taken))
        for name in written:
            os.replace(Path(stage, name), folder / name)
    for name in outdated - written:
        (folder / name).unlink()


@contextmanager
def result_file(path: str | os.PathLike[str], *inputs: str | os.PathLike[str] | None) -> Iterator[Path]:
    """A place to write the one file that a command was told to write. Enter it before the long work.

    A link keeps leading to the result, and a pipe or a device receives it. Whatever else is written into that
    place, such as a .lineidx, goes beside `path`, unless that is a stream.

    Args:
        inputs: files that the command reads, and so may not replace.
    """
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but --out must be a file")
    if path.is_file() and any(file and os.path.exists(file) and path.samefile(file) for file in inputs):
        raise ValueError(f"{path} is an input of this command: choose another --out")
    if _is_stream(path):
        with tempfile.TemporaryDirectory() as scratch:
            yield (whole := Path(scratch, path.name))
            with whole.open("rb") as source, path.open("ab") as stream:
                shutil.copyfileobj(source, stream)
        return
    target = Path(os.path.realpath(path))
    with staged_folder(target.parent) as stage:
        yield (whole := stage / path.name)
        for companion in set(stage.iterdir()) - {whole}:
            shutil.move(companion, path.parent / companion.name)
        if target.exists():
            shutil.copymode(target, whole)
        whole.rename(stage / target.name)


def _is_stream(path: Path) -> bool:
    """/dev/stdout and /dev/fd/1 are streams even where the shell has pointed them at a file."""
    is_descriptor = path.is_symlink() and re.fullmatch(
        r"/dev(/fd)?|/proc/.*/fd", os.path.realpath(path.parent)
    )
    return bool(is_descriptor) or (path.exists() and not path.is_file())


def _occupied(folder: str | os.PathLike[str], name: str) -> ValueError:
    return ValueError(f"{folder} already holds {name}, which this would overwrite: choose another --out")
