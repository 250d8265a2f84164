"""What lies beside a model's weights: its config, its tokenizer and its image processor."""

import os
from typing import Any

import transformers

from vitfast.io import check_model_size, check_source

Normalisation = tuple[Any, Any]  # the mean and the deviation of pixels from 0 to 1: numbers, or one a channel
HALVES = 0.5, 0.5


def load_config(name: str | os.PathLike[str], model_type: str) -> Any:
    check_source(name)
    check_model_size(transformers.PreTrainedConfig.get_config_dict(name)[0], f"{name}: ")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type != model_type:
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
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where there are no files, transformers makes one of the special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None


def normalisation_of(name: str) -> Normalisation:
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "preprocessor_config.json")):
        return HALVES
    processor = transformers.ViTImageProcessorPil.from_pretrained(name)
    return (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)


def image_processor(config: Any, normalisation: Normalisation = HALVES) -> Any:
    """transformers' equal of what `Pictures` does to a picture, to save beside a model."""
    mean, std = ([x] * config.num_channels if isinstance(x, float) else list(x) for x in normalisation)
    size = {"height": config.image_size, "width": config.image_size}
    return transformers.ViTImageProcessorPil(size=size, image_mean=mean, image_std=std)
