"""The original's configuration: a flat bag of attributes, saved as it is."""

import copy
import json
import os
from typing import Any, ClassVar, Self

from transformers.activations import ACT2FN

from vitfast.io import CLASSES, MODEL_LIMITS, SHARE, Range, check_model_size, read_settings, staged_folder
from vitfast.oscar._files import PathLike, require_file, without_hub_options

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
LIMITS = {
    **{name: MODEL_LIMITS[name] for name in ("vocab_size", *_DEFAULTS) if name in MODEL_LIMITS},
    "num_labels": CLASSES,
    "img_feature_dim": Range(1, 2**16),
    "num_choice": Range(1, 256),
    "cls_hidden_scale": Range(1, 64),
    "num_contrast_classes": Range(1, 256),
    "label_smoothing": SHARE,
    "drop_worst_ratio": SHARE,
    "drop_worst_after": Range(0, 1e18),
}
FIELDS = {  # all that a model reads
    *_DEFAULTS,
    *LIMITS,
    *("img_feature_type", "use_img_layernorm", "img_layer_norm_eps"),
    *("loss_type", "classifier", "tie_weights", "freeze_embedding"),
}


class BertConfig:
    """BERT's settings, and whatever other fields a file or a script gives it. docs/oscar.md lists them.

    Args:
        vocab_size_or_config_json_file: the size of the vocabulary, or a config.json to start from.
        args: `hidden_size`, `num_hidden_layers` and so on, in the original's order.
        fields: any other field. Options of the hub, such as `token`, are never kept.
    """

    pretrained_config_archive_map: ClassVar[dict[str, str]] = {}  # scripts list its keys in their help

    def __init__(self, vocab_size_or_config_json_file: int | PathLike = 30522, *args: object, **fields: Any):
        source = vocab_size_or_config_json_file
        is_file = isinstance(source, (str, os.PathLike))
        stored = read_settings(source, "json") if is_file else {"vocab_size": source}  # type: ignore[arg-type]
        if not isinstance(stored, dict):
            raise ValueError(f"{source}: expected a JSON object")
        given = dict(zip(_DEFAULTS, args, strict=False), **fields)
        vars(self).update(without_hub_options({"vocab_size": 30522, **_DEFAULTS, **stored, **given}))

    @classmethod
    def from_pretrained(cls, name: PathLike, cache_dir: PathLike | None = None, **fields: Any) -> Self:
        """Read a stored config.

        Args:
            name: a folder, a file or a Hugging Face name.
            cache_dir: where downloads are kept.
            fields: replace the stored ones. `token`, `revision`, `local_files_only`, `force_download`,
                `proxies` and `subfolder` go to the hub instead.
        """
        return cls(require_file(name, CONFIG_NAME, cache_dir=cache_dir, **fields), **fields)

    @classmethod
    def from_json_file(cls, json_file: PathLike) -> Self:
        """Read a config.json.

        Args:
            json_file: its path.
        """
        return cls(json_file)

    @classmethod
    def from_dict(cls, json_object: dict[str, Any]) -> Self:
        """The inverse of `to_dict`.

        Args:
            json_object: the fields by name.
        """
        return cls(**json_object)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(without_hub_options(vars(self)))

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def to_json_file(self, json_file_path: PathLike) -> None:
        """Write the fields as JSON.

        Args:
            json_file_path: the file to write.
        """
        folder, name = os.path.split(json_file_path)
        with staged_folder(folder) as stage:
            (stage / name).write_text(self.to_json_string())

    def save_pretrained(self, save_directory: PathLike) -> None:
        """Write config.json.

        Args:
            save_directory: the folder, which is made if need be.
        """
        self.to_json_file(os.path.join(save_directory, CONFIG_NAME))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the config has no field {name!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BertConfig) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return self.to_json_string()


def check_config(config: BertConfig) -> None:
    """The fields that are there have usable values. A file or a flag may have given them any."""
    sizes = {name: getattr(config, name) for name in LIMITS if hasattr(config, name)}
    for name, value in sizes.items():
        LIMITS[name].check(f"config.{name}", value)
    check_model_size(sizes)
    if not (isinstance(name := getattr(config, "hidden_act", "gelu"), str) and name in ACT2FN):
        raise ValueError(f"config.hidden_act must be an activation, such as gelu, not {name!r}")
    if (eps := getattr(config, "img_layer_norm_eps", None)) is not None:
        SHARE.check("config.img_layer_norm_eps", eps)


def required(config: BertConfig, name: str, purpose: str) -> Any:
    if (value := getattr(config, name, None)) is None:
        raise ValueError(f"config.{name} must be set: {purpose}")
    return value
