"""A detector's files: its weights, its settings, and the names of its classes and attributes."""

import fnmatch
import json
import os
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from vitfast.io import read_json, read_text, staged_folder, whole_characters
from vitfast.vinvl._config import Config, load_config

VERSION = 1
WHAT_TO_GET = (
    "The detector is a folder or Hugging Face name that holds vinvl_vg_x152c4.pth and "
    "VG-SGG-dicts-vgoi6-clipped.json (michelecafagna26/vinvl_vg_x152c4 is a community copy), "
    "or a folder that `vitfast vinvl train` wrote"
)
BOX_STAGE, ATTRIBUTE_STAGE = "roi_heads.box.feature_extractor.", "attribute.feature_extractor."


class LabelMap(NamedTuple):
    """Names by id. Id 0 is the background, or no attribute.

    Args:
        classes: from 1 to the number of classes.
        attributes: likewise, or empty.
    """

    classes: dict[int, str]
    attributes: dict[int, str]

    @classmethod
    def read(cls, path: Path) -> "LabelMap":
        """Read any of the original's forms.

        Args:
            path: JSON with `label_to_idx` and maybe `attribute_to_idx`, JSON from each name to its id, or a
                .tsv or .txt file with a name on each line, from id 1.
        """
        if Path(path).suffix.lower() in (".tsv", ".txt"):
            names = [line.split("\t")[0].strip() for line in read_text(path).rstrip().splitlines()]
            if not (names and all(names)):
                raise ValueError(f"{path}, line {[*names, ''].index('') + 1}: expected a class's name")
            return cls(dict(enumerate(names, 1)), {})
        tree = read_json(path)
        try:
            is_flat = tree and all(type(i) is int for i in tree.values())
            tables = (tree, {}) if is_flat else (tree["label_to_idx"], tree.get("attribute_to_idx", {}))
            return cls(*(_by_id(table, path) for table in tables))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ValueError(f"{path}: expected label_to_idx, which gives each class name its id") from error

    def write(self, path: Path) -> None:
        """The inverse of `read`.

        Args:
            path: the file to write.
        """
        tree: dict[str, Any] = {}
        for kind, names in zip(("label", "attribute"), self, strict=True):
            tree |= {f"{kind}_to_idx": {name: i for i, name in names.items()}, f"idx_to_{kind}": names}
        path.write_text(json.dumps(tree, indent=1) + "\n")


def _by_id(table: Mapping[str, Any], path: Path) -> dict[int, str]:
    names, repeated = dict[int, str](), []
    for name, index in table.items():
        if int(index) in names:
            repeated.append(name)
        elif int(index):
            names[int(index)] = whole_characters(name)
    if repeated:
        warnings.warn(f"{path}: an id keeps its first name, and not {repeated!r:.200}", stacklevel=2)
    return names


def local_copy(name: str | os.PathLike[str], patterns: list[str], advice: str, **hub: Any) -> Path:
    """`name` if it exists here, or else the matching files of that Hugging Face repository."""
    if (path := Path(name)).exists():
        return path
    if not isinstance(name, str) or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{name}: no such file or folder. {advice}")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **hub))
    except (OSError, ValueError) as error:
        raise OSError(
            f"{name} is no folder, and did not download ({type(error).__name__}). {advice}"
        ) from error


def only_file(folder: Path, *patterns: str) -> Path | None:
    """The file that matches the first pattern that any does, in any letter case."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    for pattern in patterns:
        found = [path for path in files if fnmatch.fnmatchcase(path.name.lower(), pattern)]
        if len(found) > 1:
            raise ValueError(f"{folder} holds both {found[0].name} and {found[1].name}; keep one")
        if found:
            return found[0]
    return None


def find(
    name: str | os.PathLike[str], overrides: Mapping[str, Any] | None, **hub: Any
) -> tuple[Config, Path, LabelMap | None]:
    path = local_copy(
        name, ["*.safetensors", "*.pth", "*.json", "*.y*ml", "*labelmap.tsv"], WHAT_TO_GET, **hub
    )
    folder = path if path.is_dir() else path.parent
    weights = only_file(folder, "model.safetensors", "*.pth") if path.is_dir() else path
    if weights is None:
        raise FileNotFoundError(f"{name} holds no model.safetensors or .pth file. {WHAT_TO_GET}")
    cfg = load_config(only_file(folder, "config.json", "config.y*ml", "*c4*.y*ml"), overrides)
    if (version := cfg.pop("VITFAST_FORMAT", VERSION)) != VERSION:
        raise ValueError(f"{name} has format version {version}; this vitfast reads {VERSION}")
    try:
        names = only_file(folder, "labelmap.json", "*dicts*.json", "*class2ind.json", "*labelmap.tsv")
    except ValueError as error:  # the caller may name one, or need none
        warnings.warn(f"{error}, or name it as the label map", stacklevel=3)
        names = None
    return cfg, weights, LabelMap.read(names) if names else None


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file or a PyTorch one, which is read without running any of its code."""
    try:
        state: Any = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
        return {
            key.removeprefix("module."): value.detach() for key, value in state.get("model", state).items()
        }
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is not a checkpoint of tensors and plain values alone") from error
    except (SafetensorError, RuntimeError, EOFError, AttributeError, LookupError) as error:
        raise ValueError(f"{path} is damaged, or is no checkpoint ({error!s:.200})") from error


def load_weights(model: nn.Module, path: Path, optional: dict[str, Tensor]) -> None:
    """Fill all of `model`. As in the original, a key takes the stored name that is its longest suffix."""
    stored, state, faults = optional | read_weights(path), {}, []
    for key, empty in model.state_dict().items():
        parts = key.split(".")
        names = [".".join(parts[start:]) for start in range(len(parts))]
        names.insert(1, key.replace(ATTRIBUTE_STAGE, BOX_STAGE))
        if (name := next((name for name in names if name in stored), None)) is None:
            faults.append(f"{key} is missing")
        elif stored[name].shape != empty.shape:
            faults.append(f"{key} is {tuple(stored[name].shape)}, not {tuple(empty.shape)}")
        else:
            state[key] = stored[name].to(empty.dtype, copy=name != key)  # one tensor may serve two keys
    if faults:
        listed = "; ".join(faults[:3]) + (f"; and {len(faults) - 3} more" if len(faults) > 3 else "")
        raise ValueError(f"{path} does not fit the detector's settings: {listed}")
    if unused := [k for k in stored if k.startswith("backbone.") and k.endswith("weight") and k not in state]:
        raise ValueError(f"{path} is a deeper network than the settings describe: it has {unused[0]}")
    model.load_state_dict(state, assign=next(model.parameters()).is_meta)


def save(
    folder: str | os.PathLike[str], cfg: Config, state: dict[str, Tensor], names: LabelMap | None
) -> None:
    if cfg.MODEL.ROI_ATTRIBUTE_HEAD.SHARE_BOX_FEATURE_EXTRACTOR:
        state = {key: value for key, value in state.items() if not key.startswith(ATTRIBUTE_STAGE)}
    with staged_folder(folder) as stage:
        try:
            save_file({key: value.contiguous() for key, value in state.items()}, stage / "model.safetensors")
        except SafetensorError as error:
            raise OSError(f"{folder}: could not write the weights ({error})") from error
        settings = json.dumps({"VITFAST_FORMAT": VERSION, **cfg}, indent=1, default=str)
        (stage / "config.json").write_text(settings + "\n")
        if names is not None:
            names.write(stage / "labelmap.json")
