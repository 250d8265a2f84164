"""The values that a number may take, declared beside its field. docs/limits.md lists them.

A dataclass annotates a field with a `Range` and calls `check_fields`. Settings that are a bag of names keep a
dict of ranges for `check_limits`. A flag takes a range as its `type`.
"""

import argparse
import difflib
import functools
import numbers
import os
import typing
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Number = TypeVar("Number")


@dataclass(frozen=True)
class Range:
    """From `least` to `most`, with both. Where `most` is an int, so must the value be."""

    least: float
    most: float

    def __str__(self) -> str:
        if isinstance(self.most, int):
            return f"a whole number from {self.least:,} to {self.most:,}"
        return f"a number from {self.least:,.12g} to {self.most:,.12g}"

    def __contains__(self, value: object) -> bool:
        kind = numbers.Integral if isinstance(self.most, int) else numbers.Real
        return isinstance(value, kind) and self.least <= typing.cast(float, value) <= self.most

    def check(self, name: str, value: Number) -> Number:
        if value not in self:
            raise ValueError(f"{name} must be {self}, not {value!r:.40}")
        return value

    def __call__(self, text: str) -> float:
        """A flag's value."""
        try:
            return self.check("", type(self.most)(text))
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be {self}, not {text:.40}") from None


SHARE = Range(0, 1.0)
COUNT = Range(1, 10**9)  # of steps, or of anything else that takes no memory
BATCH = Range(1, 2**20)
TOKENS = Range(1, 2**16)  # in a sequence: of text, regions or patches
PIXELS = Range(1, 2**13)  # on a picture's side
CLASSES = Range(1, 10**6)
WORKERS = Range(0, 256)

MODEL_LIMITS = {  # under transformers' names
    "num_hidden_layers": Range(1, 1024),
    "hidden_size": Range(1, 2**15),
    "pooler_output_size": Range(1, 2**15),
    "intermediate_size": Range(1, 2**17),
    "num_attention_heads": Range(1, 1024),
    "head_dim": Range(1, 2**12),
    "vocab_size": Range(1, 10**7),
    "type_vocab_size": Range(1, 1024),
    "max_position_embeddings": TOKENS,
    "num_labels": Range(0, CLASSES.most),
    "image_size": PIXELS,
    "patch_size": Range(1, 512),
    "encoder_stride": Range(1, 512),
    "num_channels": Range(1, 1024),
    "hidden_dropout_prob": SHARE,
    "attention_probs_dropout_prob": SHARE,
    "classifier_dropout": SHARE,
    "initializer_range": SHARE,
    "layer_norm_eps": SHARE,
}


@functools.cache
def limits_of(kind: type) -> dict[str, Range]:
    """The ranges that a class's fields are annotated with."""
    hints = typing.get_type_hints(kind, include_extras=True)
    notes = ((name, note) for name, hint in hints.items() for note in getattr(hint, "__metadata__", ()))
    return {name: note for name, note in notes if isinstance(note, Range)}


def check_fields(settings: object) -> None:
    """For the `__post_init__` of a dataclass whose fields are `Annotated[int, Range(...)]`."""
    whole = {name: int(x) for name, x in vars(settings).items() if isinstance(x, float) and x.is_integer()}
    kind: type = type(settings)
    check_limits(vars(settings) | whole, limits_of(kind))  # a script may say steps=1e4


def check_limits(values: Mapping[str, object], limits: Mapping[str, Range], prefix: str = "") -> None:
    """A value may be absent, None, or a list of numbers. `prefix` goes before its name in a refusal."""
    for name, allowed in limits.items():
        if (value := values.get(name)) is not None:
            for number in value if isinstance(value, (list, tuple)) else [value]:
                allowed.check(prefix + name, number)


def check_model_size(fields: Mapping[str, Any], prefix: str = "config.") -> None:
    """A transformer's config: each size by itself, then the patches and weights that they make together."""
    check_limits(fields, MODEL_LIMITS, prefix)

    def size(name: str) -> int:
        value = fields.get(name) or 1
        return max(value) if isinstance(value, (list, tuple)) else value

    patches = (size("image_size") // size("patch_size")) ** 2 if fields.get("patch_size") else 0
    if patches > TOKENS.most:
        raise ValueError(f"{prefix}image_size makes {patches:,} patches, but the most is {TOKENS.most:,}")
    layers = size("num_hidden_layers") * (4 * size("hidden_size") + 2 * size("intermediate_size"))
    tables = patches + sum(map(size, ("vocab_size", "max_position_embeddings", "num_labels")))
    weights = size("hidden_size") * (layers + tables + size("num_channels") * size("patch_size") ** 2)
    check_memory(f"a model of {weights:,} weights", 4 * weights, f"{prefix}hidden_size or num_hidden_layers")


def check_memory(what: str, size: int, lower: str) -> None:
    """Refuse `size` bytes that cannot fit. Linux would grant them, and kill the process once it used them."""
    if size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ValueError(
            f"{what} needs {size / 1e9:,.0f} GB, but this machine has {memory / 1e9:,.0f}: lower {lower}"
        )


def warn_unknown_fields(given: Iterable[str], known: Iterable[str]) -> None:
    """A config takes any field, so a misspelt one would do nothing in silence."""
    known = list(known)
    for name in given:
        if name not in known:
            (nearest,) = difflib.get_close_matches(name.lower(), known, 1, 0)
            warnings.warn(f"the model reads no field {name}; the nearest is {nearest}", stacklevel=2)
