"""A user's model with the head that it was saved with, and the one tensor that a user would read from it."""

import warnings

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

import vitfast.vit_bert  # noqa: F401 (it tells the Auto classes of its model)
from vitfast.io import load_complete, read_json
from vitfast.labelling import load_config
from vitfast.vit import PooledClassifier

_HEADS = (
    "ForSequenceClassification",
    "ForImageClassification",
    "ForTokenClassification",
    "ForMaskedLM",
    "ForQuestionAnswering",
)


def load_model(name: str, dtype: torch.dtype) -> PreTrainedModel:
    """In eval mode. A head for pre-training or for generation is left out: users embed with such a model."""
    config = load_config(name)
    saved_as = (config.architectures or [""])[0]
    kind: type[PreTrainedModel] = PooledClassifier if PooledClassifier.is_in(name) else transformers.AutoModel
    if any(head in saved_as for head in _HEADS) and hasattr(transformers, saved_as):
        kind = getattr(transformers, saved_as)
    elif "For" in saved_as:
        warnings.warn(f"{name} runs without the head of its {saved_as}", stacklevel=1)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    return load_complete(kind, name, ("pooler.",), config=config, dtype=dtype).eval()


def pooling_of(name: str) -> str:
    """As a sentence-transformers model says: "cls", "lasttoken" or, by default, the mean."""
    file = cached_file(name, "1_Pooling/config.json", _raise_exceptions_for_missing_entries=False)
    fields = read_json(file) if file else {}
    for way, flag in ("cls", "pooling_mode_cls_token"), ("lasttoken", "pooling_mode_lasttoken"):
        if fields.get(flag) or fields.get("pooling_mode") == way:
            return way
    return "mean"


class Answers(nn.Module):
    """Gives logits, for each input or each token, or else an embedding of each input."""

    def __init__(self, model: PreTrainedModel, pooling: str) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        if hasattr(self.model, "get_text_features"):
            return self._of_towers(inputs)
        output = self.model(**inputs)
        if "logits" in output:
            return output.logits
        if "start_logits" in output:
            return torch.stack([output.start_logits, output.end_logits], dim=2)
        if "pixel_values" in inputs and output.get("pooler_output") is not None and not self._has_pooler():
            return output.pooler_output
        hidden = output.last_hidden_state
        if "pixel_values" in inputs:
            return hidden[:, 0]
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        if self.pooling != "mean":
            place = mask.cumsum(dim=1)
            mask = mask * (place == (1 if self.pooling == "cls" else place[:, -1:]))
        return (hidden * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)

    def _has_pooler(self) -> bool:
        """Such a layer is often not in the checkpoint, and then random."""
        return getattr(self.model, "pooler", None) is not None

    def _of_towers(self, inputs: dict[str, Tensor]) -> Tensor:
        text = {name: values for name, values in inputs.items() if name in ("input_ids", "attention_mask")}
        picture = {name: values for name, values in inputs.items() if name not in text}
        towers = (self.model.get_text_features, text), (self.model.get_image_features, picture)
        return torch.cat([tower(**own).pooler_output for tower, own in towers if own], dim=1)
