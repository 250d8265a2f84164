"""What decides a run's result, in a form that a checkpoint can hold and a resumed run can compare."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Recipe = dict[str, Any]  # JSON values, by the name that a refusal gives them

_PREFIX = "sha256:"
_BLOCK, _BLOCKS = 2**16, 64
_BOOKKEEPING = ("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version")


def fingerprint(*parts: object) -> str:
    """A short digest for `Task.recipe`, which does not depend on where anything is stored.

    Args:
        parts: modules (their weights), tensors, arrays, `Path`s of files (their content), iterators of any
            of these, and JSON values. A file over 4 MB counts by its size and 64 evenly spread blocks.
    """
    digest = hashlib.sha256()
    for piece in _pieces(iter(parts)):
        digest.update(piece)
    return _PREFIX + digest.hexdigest()[:16]


def files_recipe(name: str, paths: Sequence[Path]) -> Recipe:
    """For files that a run reads through as it starts, so that it can afford to notice any edit."""
    recipe = {name: fingerprint(*paths)}
    if sampled := [path for path in paths if path.stat().st_size > _BLOCK * _BLOCKS]:
        recipe[f"a part of {name}"] = fingerprint(map(_whole_digest, sampled))
    return recipe


def config_recipe(config: "PreTrainedConfig") -> Recipe:
    """The fields of a model's config, for `Task.recipe`."""
    return {f"config.{name}": value for name, value in config.to_dict().items() if name not in _BOOKKEEPING}


def changes(before: Recipe, now: Recipe, prefix: str = "") -> Iterator[str]:
    """An entry that the checkpoint lacks is taken on trust, so that one of an earlier version resumes."""
    for key, new in now.items():
        name, old = prefix + key, before.get(key, new)
        if isinstance(old, dict) and isinstance(new, dict) and key.isupper():  # a section of settings
            yield from changes(old, new, f"{name}.")
        elif old != new:
            is_digest = str(new).startswith(_PREFIX)
            yield f"{name} has changed" if is_digest else f"{name} was {old!s:.80}, not {new!s:.80}"


def _whole_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _pieces(part: object) -> Iterator[bytes | memoryview]:
    if isinstance(part, Iterator):
        for item in part:
            yield from _pieces(item)
    elif isinstance(part, nn.Module):
        yield from _pieces(iter(part.state_dict().values()))
    elif isinstance(part, Tensor):
        yield part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
    elif isinstance(part, np.ndarray):
        yield part.tobytes()
    elif isinstance(part, Path):
        yield b"%d" % (size := part.stat().st_size)
        with part.open("rb") as file:
            for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(start)
                yield file.read(_BLOCK)
    else:
        yield json.dumps(part, sort_keys=True).encode() + b"\n"
