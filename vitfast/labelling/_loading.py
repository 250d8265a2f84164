"""What lies beside a model's weights: its config, its tokenizer and its image processor."""

import os
from typing import Any

import numpy as np
import transformers

from vitfast.io import PIXELS, Range, check_limits, check_model_size, check_source, loading

Normalisation = tuple[Any, Any]  # the mean and the deviation of pixels from 0 to 1: numbers, or one a channel
HALVES = 0.5, 0.5

_FACTOR = Range(1e-6, 1e6)
PROCESSOR_LIMITS = {"image_mean": Range(-1e6, 1e6), "image_std": _FACTOR, "rescale_factor": _FACTOR}


def load_config(name: str | os.PathLike[str], model_type: str | None = None) -> Any:
    check_source(name)
    with loading(name, "config"):
        fields = transformers.PreTrainedConfig.get_config_dict(name)[0]
        for tower in ("", "text_config", "vision_config"):
            check_model_size((fields.get(tower) or {}) if tower else fields, tower and f"{tower}.")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.id2label = {index: str(label) for index, label in config.id2label.items()}
    for secret in ("token", "use_auth_token"):  # which would be saved again with the model
        vars(config).pop(secret, None)
    if model_type not in (None, config.model_type):
        raise ValueError(f"{name} is a {config.model_type} model, but a {model_type} model is needed")
    return config


def load_tokenizer(name: str, config: Any) -> Any:
    if (tokenizer := tokenizer_of(name)) is None:
        raise ValueError(f"{name} has no tokenizer: save one beside the model")
    if len(tokenizer) > config.vocab_size:
        raise ValueError(
            f"{name}: its tokenizer has {len(tokenizer)} tokens, but its model {config.vocab_size}"
        )
    return tokenizer


def tokenizer_of(name: str) -> Any:
    with loading(name, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where there are no files, transformers makes one of the special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None


def normalisation_of(name: str) -> Normalisation:
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "preprocessor_config.json")):
        return HALVES
    processor = load_processor(name)
    white = round(255 * (processor.rescale_factor if processor.do_rescale else 1), 6)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    return (np.array(mean) / white).tolist(), (np.array(std) / white).tolist()


def load_processor(name: str) -> Any:
    with loading(name, "image processor"):
        processor = transformers.ViTImageProcessorPil.from_pretrained(name)
        sides = dict(processor.size or {})
        check_limits(sides, dict.fromkeys(sides, PIXELS), "size.")
        check_limits(fields := processor.to_dict(), PROCESSOR_LIMITS)
        if processor.do_normalize and None in (fields.get("image_mean"), fields.get("image_std")):
            raise ValueError("do_normalize needs image_mean and image_std")
    return processor


def image_processor(config: Any, normalisation: Normalisation = HALVES) -> Any:
    """transformers' equal of what `Pictures` does to a picture, to save beside a model."""
    mean, std = ([x] * config.num_channels if isinstance(x, float) else list(x) for x in normalisation)
    size = {"height": config.image_size, "width": config.image_size}
    return transformers.ViTImageProcessorPil(size=size, image_mean=mean, image_std=std)
