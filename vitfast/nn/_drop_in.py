"""What the subclasses of transformers' models share."""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vitfast.io._checkpoints import staged_folder
from vitfast.nn._blocks import Block, Layer
from vitfast.nn._encoder import Encoded, Rows
from vitfast.nn._modules import is_hooked, is_tokenwise
from vitfast.ops import announce_fallback

Function = TypeVar("Function", bound=Callable[..., Any])

_KNOWN_OPTIONS = (
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "use_cache",
    "num_items_in_batch",
)


class DropIn:
    """Mixed in before a `PreTrainedModel`."""

    @classmethod
    def is_custom_code(cls) -> bool:
        return False  # or transformers would not rename checkpoint keys as it does for the parent class

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As transformers', but a failure leaves the folder's earlier checkpoint whole."""
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("repo_id", Path(save_directory).name)
        with staged_folder(save_directory) as stage:
            super().save_pretrained(stage, *args, **kwargs)  # type: ignore[misc]


_constructed: set[type] = set()


def adopt(module: Any, kind: type) -> None:
    """Turn one of transformers' models into its drop-in subclass."""
    # transformers records a class's hidden states only once it has built one.
    if type(module) is not kind and kind not in _constructed:
        with torch.device("meta"):
            kind(copy.deepcopy(module.config))
        _constructed.add(kind)
    module.__class__ = kind


def drop_in_for(module: nn.Module, base: type, heads: Sequence[type]) -> type | None:
    """The class that `module` can be adopted by. Other heads stay as they are, and call the fused base."""
    if isinstance(module, DropIn):
        return type(module)
    for kind in (base, *heads):
        if type(module) is kind.__bases__[-1]:
            return kind
    if isinstance(module, base.__bases__[-1]):
        raise ValueError(f"cannot fuse this {type(module).__name__}: it is a subclass of {base.__name__}")
    return None


def same_signature(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """`Trainer` and `pipeline` read a forward method's signature to decide what to pass it."""
    return functools.wraps(original, assigned=(), updated=())  # type: ignore[return-value]


def rows_to_compute(rows: Rows, skip_padding: bool, model: nn.Module, pooler: nn.Module | None) -> Rows:
    """The rows that a head asked its base model for, unless a hook or another pooler may read the rest."""
    if isinstance(rows, Tensor):
        return rows
    if rows == "first" and not is_hooked(model) and (pooler is None or is_tokenwise(pooler)):
        return rows
    return "visible" if skip_padding else "all"


def pool(pooler: nn.Module | None, encoded: Encoded) -> Tensor | None:
    if pooler is None:
        return None
    whole = encoded.positions is None and not is_tokenwise(pooler)  # transformers' own reads the first row
    return pooler(encoded.hidden if whole else encoded.first[:, None])


def output_options(config: Any, options: dict[str, Any]) -> dict[str, Any]:
    names = "output_attentions", "output_hidden_states"
    return {name: getattr(config, name) if options.get(name) is None else options[name] for name in names}


def needs_original(
    config: Any,
    layers: Sequence[Layer],
    options: dict[str, Any],
    head_mask: Tensor | None,
    reason: str | None = None,
) -> bool:
    """Whether a call asks for something that only transformers' own forward pass does. If so, say why."""
    outputs = output_options(config, options)
    if unknown := [
        name for name, value in options.items() if value is not None and name not in _KNOWN_OPTIONS
    ]:
        reason = f"it was given {', '.join(unknown)}"
    elif not all(isinstance(wanted, bool) for wanted in outputs.values()):
        reason = "it was asked for some layers' outputs only"
    elif getattr(config, "is_causal", False) or getattr(config, "is_decoder", False):
        reason = "it is configured as a decoder"
    elif outputs["output_attentions"] and not all(isinstance(layer, Block) for layer in layers):
        reason = "output_attentions was asked of a hooked or replaced layer"
    if reason is None:
        return False
    if head_mask is not None:
        raise ValueError(f"head_mask cannot be applied to this model: {reason}")
    announce_fallback(f"{config.model_type} runs on transformers' own forward pass: {reason}")
    return True
