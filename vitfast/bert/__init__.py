"""Drop-ins for transformers' BERT classes."""

from transformers import BertConfig

from vitfast.bert._models import BertForMaskedLM, BertForPreTraining, BertForSequenceClassification, BertModel

__all__ = [
    "BertConfig",
    "BertForMaskedLM",
    "BertForPreTraining",
    "BertForSequenceClassification",
    "BertModel",
]
