"""Training state: nested dicts and lists of tensors and plain values, in one safetensors file."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vitfast._old_files import current_recipe
from vitfast.io import STAGE_PREFIX, staged_folder
from vitfast.training._recipe import Recipe

FORMAT, VERSION = "vitfast-training-state", 1


def checkpoints(out: Path) -> list[Path]:
    """The checkpoints of a run, oldest first."""
    found = (re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in out.glob("checkpoints/*"))
    return [out / "checkpoints" / match[0] for match in sorted(filter(None, found), key=lambda m: int(m[1]))]


def save_checkpoint(out: Path, step: int, state: dict[str, Any], keep: int) -> None:
    """The file takes its name only once it is whole and on the disk. Older ones go after that."""
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_encode(state, "", tensors, set()))
    with staged_folder(out / "checkpoints") as stage:
        path = stage / f"step-{step:08d}.safetensors"
        save_file(tensors, path, {"format": FORMAT, "version": str(VERSION), "tree": tree})
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    for old in checkpoints(out)[:-keep]:
        old.unlink()


def remove_unfinished(out: Path) -> None:
    """What a run that was killed while saving left behind."""
    for stage in (*out.glob(f"{STAGE_PREFIX}*"), *out.glob(f"checkpoints/{STAGE_PREFIX}*")):
        shutil.rmtree(stage)


def load_checkpoint(path: Path) -> dict[str, Any]:
    with _opened(path) as (tree, file):
        return _decode(tree, file)


def stored_recipe(out: str | os.PathLike[str]) -> Recipe:
    """That of the run in a folder, or nothing if it holds none. No tensor is read."""
    if not (found := checkpoints(Path(out))):
        return {}
    with _opened(found[-1]) as (tree, file):
        return current_recipe(_decode(dict(tree["dict"])["recipe"], file))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, safe_open]]:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise ValueError(f"{path} holds no vitfast training state")
            if (version := header.get("version")) != str(VERSION):
                raise ValueError(f"{path} has format version {version}; this vitfast reads {VERSION}")
            yield json.loads(header["tree"]), file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Remove it to resume from the one before") from error


def _encode(value: object, name: str, tensors: dict[str, Tensor], storages: set[int]) -> object:
    if isinstance(value, Tensor):
        storage = value.untyped_storage().data_ptr()
        tensor = value.detach().to("cpu", copy=storage in storages)  # safetensors refuses tied weights
        tensors[name] = tensor.contiguous()
        storages.add(storage)
        return {"tensor": name}
    if isinstance(value, dict):  # as pairs, since an optimizer's keys are integers
        return {"dict": [[k, _encode(v, f"{name}/{k}", tensors, storages)] for k, v in value.items()]}
    if isinstance(value, (list, tuple)):
        items = [_encode(item, f"{name}/{i}", tensors, storages) for i, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value


def _decode(node: object, file: safe_open) -> Any:
    match node:
        case {"tensor": name}:
            return torch.clone(file.get_tensor(name))  # not a view of a file that will be removed
        case {"dict": pairs}:
            return {key: _decode(value, file) for key, value in pairs}
        case {"tuple": items}:
            return tuple(_decode(items, file))
        case list():
            return [_decode(item, file) for item in node]
    return node
