"""Which of transformers' BERT modules `vitfast.fuse` takes over."""

from typing import Any

from vitfast.bert import _models
from vitfast.nn._drop_in import adopt, drop_in_for

__all__ = ["adopt", "fused_class"]

_HEADS = _models.BertForMaskedLM, _models.BertForPreTraining, _models.BertForSequenceClassification


def fused_class(module: Any) -> type | None:
    if module.config.is_decoder:
        raise ValueError(f"cannot fuse this {type(module).__name__}: it is a decoder (is_decoder)")
    return drop_in_for(module, _models.BertModel, _HEADS)
