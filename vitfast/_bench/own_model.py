"""`vitfast bench --model`: one model as it is, fused, and frozen in each precision."""

import copy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import vitfast
from vitfast._bench.measure import medians
from vitfast._bench.quick import Setting
from vitfast.io import loading
from vitfast.labelling import load_config

_SECONDS, _USUAL_LENGTH = 15, 128


def race_model(name: str, setting: Setting, length: int | None) -> tuple[list[dict[str, Any]], str]:
    """A row for each way to run the model, and what `explain` says of it frozen."""
    config = load_config(name)
    inputs = {key: value.to(setting.device) for key, value in _inputs(config, setting, length).items()}
    with loading(name, "weights"):
        original = transformers.AutoModel.from_pretrained(name, dtype=setting.dtype, trust_remote_code=False)
    original = original.to(setting.device).eval()

    def twin() -> Any:  # on the same weights
        return copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})

    models = {"transformers": original, "fused": vitfast.fuse(twin()), "frozen": vitfast.freeze(twin())}
    if setting.dtype == torch.float32:
        models["frozen, bfloat16"] = vitfast.freeze(twin(), precision="bfloat16")
    if setting.device == "cpu":
        models["frozen, int8"] = vitfast.freeze(twin(), precision="int8")
    else:
        models["frozen, CUDA graphs"] = vitfast.freeze(twin(), cuda_graphs=True)

    works = [partial(model, **inputs) for model in models.values()]
    with torch.inference_mode():
        answers = [_answers(work()) for work in works]
        times = medians(works, setting.device, _SECONDS)
    return [
        {
            "way": way,
            "ms": ms,
            "ratio": times[0] / ms,
            "largest_difference": (answer - answers[0]).abs().max().item(),
        }
        for way, ms, answer in zip(models, times, answers, strict=True)
    ], vitfast.explain(models["frozen"])


def _inputs(config: Any, setting: Setting, length: int | None) -> dict[str, Tensor]:
    text, vision = (getattr(config, name, config) for name in ("text_config", "vision_config"))
    inputs = {}
    if hasattr(text, "vocab_size"):
        most = getattr(text, "max_position_embeddings", _USUAL_LENGTH)
        most -= text.pad_token_id + 1 if text.model_type in ("roberta", "xlm-roberta", "mpnet") else 0
        if length and length > most:
            raise ValueError(f"--length is {length}, but the model has {most} positions")
        inputs["input_ids"] = torch.randint(
            text.vocab_size, (setting.batch, length or min(most, _USUAL_LENGTH))
        )
    elif length:
        raise ValueError("--length is for a model that reads text")
    if isinstance(side := getattr(vision, "image_size", None), int):
        inputs["pixel_values"] = torch.randn(
            setting.batch, vision.num_channels, side, side, dtype=setting.dtype
        )
    if not inputs:
        raise ValueError(f"a {config.model_type} model reads neither text nor square pictures")
    return inputs


def _answers(output: Any) -> Tensor:
    return torch.cat([value.float().flatten() for value in output.values() if isinstance(value, Tensor)])
