"""What lies beside a model's weights: its config, its tokenizer and its length."""

import os

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from vitfast.io import TOKENS, check_model_size, check_source, loading
from vitfast.labelling._sentences import Tokens


def load_config(name: str | os.PathLike[str], model_type: str | None = None) -> PreTrainedConfig:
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


def load_tokenizer(name: str, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    if (tokenizer := tokenizer_of(name)) is None:
        raise ValueError(f"{name} has no tokenizer: save one beside the model")
    if len(tokenizer) > (known := config.get_text_config().vocab_size):
        raise ValueError(f"{name}: its tokenizer has {len(tokenizer)} tokens, but its model {known}")
    return tokenizer


def tokenizer_of(name: str) -> PreTrainedTokenizerBase | None:
    with loading(name, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where there are no files, transformers makes one of the special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None


def positions_in(model: PreTrainedModel) -> int:
    """The most tokens in a text. RoBERTa and its relatives number theirs from after the padding's index."""
    for name, table in model.named_modules():
        is_positions = name.endswith("position_embeddings")
        if is_positions and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return table.num_embeddings - table.padding_idx - 1
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", TOKENS.most)
    return int(min(stated, TOKENS.most))


def check_length(length: int, model: PreTrainedModel, owner: str, flag: str = "--max-length") -> int:
    if length > (most := positions_in(model)):
        raise ValueError(f"{flag} is {length}, but {owner} has {most} positions")
    return length


def tokens_for(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, length: int | None) -> Tokens:
    """By default, texts are as long as the model and its tokenizer say that they may be."""
    length = length or min(positions_in(model), int(tokenizer.model_max_length))
    has_segments = getattr(model.config, "type_vocab_size", 0) > 1
    return Tokens(tokenizer, check_length(length, model, "the model"), has_segments)
