"""The original's configuration: a flat bag of attributes, saved as it is."""

import copy
import json
import os
from typing import Any, ClassVar, Self

from transformers.activations import ACT2FN

from vitfast.io._checkpoints import staged_folder
from vitfast.io._text import read_json
from vitfast.oscar._files import PathLike, require_file

CONFIG_NAME = "config.json"

_DEFAULTS = {  # the first eleven in the order of the original's positional arguments
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "initializer_range": 0.02,
    "layer_norm_eps": 1e-12,
    "num_labels": 2,
    "finetuning_task": None,
    "output_attentions": False,
    "output_hidden_states": False,
    "torchscript": False,
}
_COUNTS = (
    "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size max_position_embeddings "
    "type_vocab_size num_labels img_feature_dim num_choice cls_hidden_scale num_contrast_classes"
)
_SHARES = (
    "hidden_dropout_prob attention_probs_dropout_prob initializer_range layer_norm_eps label_smoothing "
    "drop_worst_ratio"
)


class BertConfig:
    """BERT's settings, and whatever other fields a file or a script gives it. docs/oscar.md lists them."""

    pretrained_config_archive_map: ClassVar[dict[str, str]] = {}  # scripts list its keys in their help

    def __init__(self, vocab_size_or_config_json_file: int | PathLike = 30522, *args: Any, **fields: Any):
        source = vocab_size_or_config_json_file
        stored = read_json(source) if isinstance(source, (str, os.PathLike)) else {"vocab_size": source}
        vars(self).update({"vocab_size": 30522, **_DEFAULTS}, **stored)
        vars(self).update(zip(_DEFAULTS, args, strict=False), **fields)

    @classmethod
    def from_pretrained(cls, name: PathLike, cache_dir: PathLike | None = None, **fields: Any) -> Self:
        """From a folder, a file or a Hugging Face name. `fields` replace the stored ones."""
        return cls(require_file(name, CONFIG_NAME, cache_dir=cache_dir), **fields)

    @classmethod
    def from_json_file(cls, json_file: PathLike) -> Self:
        return cls(json_file)

    @classmethod
    def from_dict(cls, json_object: dict[str, Any]) -> Self:
        return cls(**json_object)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def to_json_string(self) -> str:
        return json.dumps(vars(self), indent=2, sort_keys=True) + "\n"

    def to_json_file(self, json_file_path: PathLike) -> None:
        folder, name = os.path.split(json_file_path)
        with staged_folder(folder) as stage:
            (stage / name).write_text(self.to_json_string())

    def save_pretrained(self, save_directory: PathLike) -> None:
        self.to_json_file(os.path.join(save_directory, CONFIG_NAME))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the config has no field {name!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BertConfig) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return self.to_json_string()


def check_config(config: Any) -> None:
    """The fields that are there have usable values. A file or a flag may have given them any."""
    for names, usable, expected in (
        (_COUNTS, lambda x: isinstance(x, int) and x > 0, "a whole number above 0"),
        (_SHARES, lambda x: isinstance(x, (int, float)) and 0 <= x <= 1, "a number from 0 to 1"),
        ("hidden_act", lambda x: isinstance(x, str) and x in ACT2FN, "an activation, such as gelu"),
    ):
        for name in names.split():
            if hasattr(config, name) and not usable(value := getattr(config, name)):
                raise ValueError(f"config.{name} must be {expected}, not {value!r}")


def required(config: Any, name: str, purpose: str) -> Any:
    if (value := getattr(config, name, None)) is None:
        raise ValueError(f"config.{name} must be set: {purpose}")
    return value
