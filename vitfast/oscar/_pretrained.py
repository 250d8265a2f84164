"""What the six classes share: fresh weights, and the original's checkpoints in all their forms."""

import functools
import logging
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.bert.modeling_bert import BertLayer

from vitfast.io import staged_folder
from vitfast.oscar._config import BertConfig, check_config
from vitfast.oscar._files import HUB_OPTIONS, PathLike, require_file

WEIGHTS_NAME, ORIGINAL_WEIGHTS_NAME = "model.safetensors", "pytorch_model.bin"

_WORDS = "bert.embeddings.word_embeddings.weight"
_DECODER, _BIAS = "cls.predictions.decoder.weight", "cls.predictions.bias"
_RENAMES = {  # applied in order
    r"^module\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^(?=(embeddings|encoder|pooler|img_embedding|LayerNorm)\.)": "bert.",
    r"^(?=(transform|decoder)\.)": "cls.predictions.",  # the captioning head of 2020
    r"^cls\.predictions\.decoder\.bias$": _BIAS,  # today's transformers
}

logger = logging.getLogger("vitfast.oscar")


class ShapeMismatchError(ValueError, RuntimeError):
    """A RuntimeError as in the original, and a ValueError as every user's mistake is here."""


class Pretrained(nn.Module):
    config_class, base_model_prefix = BertConfig, "bert"
    _may_change_shape: tuple[str, ...] = ()  # prefixes of weights that start fresh if the stored do not fit

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        check_config(config)
        self.config = config

    def init_weights(self, module: nn.Module) -> None:
        """Give a layer fresh weights, as in `model.apply(model.init_weights)`.

        Args:
            module: the layer. Its children are left alone.
        """
        if isinstance(module, (nn.Linear, nn.Embedding)):
            nn.init.normal_(module.weight, std=self.config.initializer_range)
        elif isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
        if isinstance(module, (nn.Linear, nn.LayerNorm)) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def tie_weights(self) -> None:
        pass

    def gradient_checkpointing_enable(self) -> None:
        """Recompute each layer in backward instead of keeping its activations."""
        for layer in self.modules():
            if isinstance(layer, BertLayer):
                layer.gradient_checkpointing = True
                layer._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        *,
        config: BertConfig | None = None,
        state_dict: Mapping[str, Tensor] | None = None,
        cache_dir: PathLike | None = None,
        from_tf: bool = False,
        output_loading_info: bool = False,
        **fields: Any,
    ) -> Any:
        """The model in eval mode. A warning names the weights that the checkpoint leaves random.

        Args:
            pretrained_model_name_or_path: a folder or a Hugging Face name, of OSCAR+ or of plain BERT.
            config: replaces the stored one.
            state_dict: replaces the stored weights.
            cache_dir: where downloads are kept.
            from_tf: must be false.
            output_loading_info: also return a dict with `missing_keys` and `unexpected_keys`.
            fields: set on the config. `token`, `revision`, `local_files_only`, `force_download`, `proxies`
                and `subfolder` go to the hub instead.
        """
        name = pretrained_model_name_or_path
        hub = {option: fields.pop(option) for option in HUB_OPTIONS if option in fields}
        hub["cache_dir"] = cache_dir
        if from_tf:
            raise ValueError("from_tf: TensorFlow checkpoints are not read; convert this one to PyTorch")
        config = BertConfig.from_pretrained(name, **hub) if config is None else config
        for field, value in fields.items():
            setattr(config, field, value)
        stored = read_weights(name, **hub) if state_dict is None else _todays_names(state_dict)
        model = cls(config)
        report = model._load(stored, name)
        if missing := report["missing_keys"]:
            logger.warning("%s leaves these weights of %s random: %s", name, cls.__name__, ", ".join(missing))
        return (model.eval(), report) if output_loading_info else model.eval()

    def save_pretrained(self, save_directory: PathLike, safe_serialization: bool = True) -> None:
        """Write config.json and the weights, whole or not at all.

        Args:
            save_directory: the folder, which is made if need be.
            safe_serialization: False writes pytorch_model.bin, the only form that the original reads.
        """
        weights = {key: value.detach().to("cpu", copy=True) for key, value in self.state_dict().items()}
        with staged_folder(save_directory) as stage:
            self.config.save_pretrained(stage)
            try:
                if safe_serialization:
                    save_file(weights, stage / WEIGHTS_NAME, {"format": "pt"})
                else:
                    torch.save(weights, stage / ORIGINAL_WEIGHTS_NAME)
            except (SafetensorError, RuntimeError) as error:
                raise OSError(f"{save_directory}: could not write the weights ({error})") from error
        outdated = ORIGINAL_WEIGHTS_NAME if safe_serialization else WEIGHTS_NAME
        Path(save_directory, outdated).unlink(missing_ok=True)

    def _load(self, stored: dict[str, Tensor], name: PathLike) -> dict[str, list[str]]:
        if not hasattr(self, "bert"):
            stored = {key.removeprefix("bert."): value for key, value in stored.items()}
        own = self.state_dict(keep_vars=True)
        for key in [key for key in own if key in stored and own[key].shape != stored[key].shape]:
            if not key.startswith(self._may_change_shape):
                raise ShapeMismatchError(
                    f"{name} has {key} of shape {tuple(stored[key].shape)}, "
                    f"but the config asks for {tuple(own[key].shape)}"
                )
            del stored[key]
        apart = _DECODER in own and has_own_decoder(stored)
        if apart and getattr(self.config, "tie_weights", False):
            apart = False  # the decoder is loaded after the word embeddings, so it wins, as in the original
            warnings.warn(
                f"{name} has a decoder that differs from its word embeddings, and tie_weights makes one "
                "overwrite the other. Set tie_weights=false to keep both",
                stacklevel=3,
            )
        elif apart:
            decoder = self.get_submodule(_DECODER.removesuffix(".weight"))
            decoder.weight = own[_DECODER] = nn.Parameter(own[_DECODER].detach().clone())
        missing, unexpected = self.load_state_dict(stored, strict=False)
        if not apart:
            self.tie_weights()
        loaded = {id(own[key]) for key in own.keys() & stored.keys()}
        missing = [key for key in missing if id(own[key]) not in loaded]
        return {"missing_keys": missing, "unexpected_keys": unexpected, "error_msgs": []}


def has_own_decoder(weights: Mapping[str, Tensor]) -> bool:
    return {_DECODER, _WORDS} <= weights.keys() and not torch.equal(weights[_DECODER], weights[_WORDS])


def weights_file(name: PathLike, **hub: Any) -> Path:
    return require_file(name, WEIGHTS_NAME, ORIGINAL_WEIGHTS_NAME, **hub)


def read_weights(name: PathLike, **hub: Any) -> dict[str, Tensor]:
    """Under today's names."""
    path = weights_file(name, **hub)
    try:
        weights = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
        raise ValueError(f"{path} is damaged, or holds more than weights") from error
    if not isinstance(weights, Mapping) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise ValueError(f"{path} holds no state dict")
    return _todays_names(weights)


def _todays_names(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for key, value in stored.items():
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        weights[key] = value
    if "decoder.weight" in stored:  # the head of 2020 had no bias
        weights.setdefault(_BIAS, weights[_DECODER].new_zeros(len(weights[_DECODER])))
    if _BIAS in weights and _WORDS in weights:  # transformers leaves a tied decoder out of its files
        weights.setdefault(_DECODER, weights[_WORDS])
    return weights
