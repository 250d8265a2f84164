"""A classifier for the picture encoders that transformers has none for, such as DINOv3."""

import os
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModel,
    AutoModelForImageClassification,
    PreTrainedConfig,
)
from transformers.modeling_outputs import ImageClassifierOutput
from transformers.utils import cached_file

_HEAD_FILE = "classifier.safetensors"


class PooledClassifier(nn.Module):
    """A linear layer on the pooled output. It stands in for an Auto class as well as for the model.

    The head has a file of its own, so the folder stays one that `AutoModel` opens.
    """

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base, self.config = base, base.config
        self.classifier = nn.Linear(self.config.hidden_size, self.config.num_labels, dtype=base.dtype)

    @staticmethod
    def is_in(name: str) -> bool:
        return os.path.exists(os.path.join(name, _HEAD_FILE))

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> "PooledClassifier":
        return cls(AutoModel.from_config(config))

    @classmethod
    def from_pretrained(cls, name: str, **options: Any) -> tuple["PooledClassifier", dict[str, Any]]:
        """With `output_loading_info`."""
        base, report = AutoModel.from_pretrained(name, **options)
        model, missing = cls(base), [f"base.{key}" for key in report["missing_keys"]]
        if file := cached_file(name, _HEAD_FILE, _raise_exceptions_for_missing_entries=False):
            model.classifier.load_state_dict(load_file(file))
        else:
            missing += ["classifier.weight", "classifier.bias"]
        return model, {"missing_keys": missing}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        self.base.save_pretrained(folder)
        save_file(self.classifier.state_dict(), Path(folder, _HEAD_FILE))

    def forward(self, **inputs: Tensor) -> ImageClassifierOutput:
        return ImageClassifierOutput(logits=self.classifier(self.base(**inputs).pooler_output))


def classifier_kind(name: str, config: PreTrainedConfig) -> Any:
    """What makes a classifier of pictures from this config."""
    if type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return AutoModelForImageClassification
    if hasattr(config, "patch_size") and not hasattr(config, "vocab_size") and type(config) in MODEL_MAPPING:
        return PooledClassifier
    raise ValueError(f"{name} is a {config.model_type} model, but an encoder of pictures is needed")
