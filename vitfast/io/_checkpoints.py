"""Checkpoints: named when they are damaged, and refused for inference if they leave weights random."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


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


def load_partly(
    model_class: "type[PreTrainedModel]",
    name: str | os.PathLike[str],
    may_lack: tuple[str, ...],
    **options: object,
) -> "tuple[PreTrainedModel, list[str]]":
    """`model_class.from_pretrained`, and the weights that it left random. They must have these prefixes."""
    with loading(name, "weights"):
        model, report = model_class.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(may_lack)):
        listed = ", ".join(missing[:4]) + (f" and {len(missing) - 4} more" if len(missing) > 4 else "")
        raise ValueError(f"{name} is no complete {type(model).__name__}: it would leave {listed} random")
    return model, sorted(report["missing_keys"])


def load_complete(
    model_class: "type[PreTrainedModel]",
    name: str | os.PathLike[str],
    may_lack: tuple[str, ...] = (),
    **options: object,
) -> "PreTrainedModel":
    return load_partly(model_class, name, may_lack, **options)[0]


def check_finite(scores: Tensor, source: object) -> Tensor:
    """The largest of NaNs is the first, which would pass for an answer. `source` names the model's input."""
    if not scores.isfinite().all():
        raise ValueError(
            f"{source}: the model's output is not finite. Its weights are damaged, or overflow this --dtype"
        )
    return scores
