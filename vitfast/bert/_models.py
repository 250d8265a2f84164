"""transformers' BERT classes, with their modules and checkpoints, on the fused encoder.

The heads keep transformers' forward pass, and only tell `BertModel` which rows they read.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.models.bert import modeling_bert as original
from transformers.utils import can_return_tuple

from vitfast._families import LikeBert, bert_adapter
from vitfast.nn import DropIn, ReadsFirstRow, adopt, picked

_IGNORED_LABEL = -100


class BertModel(LikeBert, original.BertModel):
    """transformers' `BertModel`. `forward` also takes two keywords, here and in every head:

    head_mask: (heads) or (layers,heads), a factor on the attention weights.
    skip_padding: do no work on padded positions, and give zeros there instead of transformers' values.
    """

    _adapter = bert_adapter(original, "Bert")
    _pooler = original.BertPooler


class _Head(DropIn):
    bert: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        adopt(self.bert, BertModel)


class BertForSequenceClassification(_Head, ReadsFirstRow, original.BertForSequenceClassification):
    """transformers' class. It skips padding, and its last layer computes the class token only."""


class BertForTokenClassification(_Head, original.BertForTokenClassification):
    """transformers' class. With `skip_padding=True`, the logits at padded positions mean nothing."""


class BertForQuestionAnswering(_Head, original.BertForQuestionAnswering):
    """transformers' class. Its loss takes in padded positions, so `skip_padding=True` changes that loss."""


class _LanguageHead(_Head):
    def forward(self, *args: Any, masked_only: bool = False, **kwargs: Any) -> Any:
        if masked_only:
            return self._labelled_only(*args, **kwargs)
        return self._original.forward(self, *args, **kwargs)

    @can_return_tuple
    def _labelled_only(
        self,
        *args: Any,
        labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if labels is None:
            raise ValueError("masked_only=True needs labels, passed by keyword")
        rows = labels != _IGNORED_LABEL
        output = self._original.forward(self, *args, _rows=rows, return_dict=True, **kwargs)
        loss = F.cross_entropy(output[0], picked(labels, rows, len(output[0])))
        if (pairs := output.get("seq_relationship_logits")) is None:
            return type(output)(loss, **output)
        if next_sentence_label is None:  # as in transformers, both labels or no loss
            return output
        return type(output)(loss + F.cross_entropy(pairs, next_sentence_label.flatten()), **output)


class BertForMaskedLM(_LanguageHead, original.BertForMaskedLM):
    """transformers' class. With `masked_only=True` the loss is the same, padding is skipped, and `logits` is
    (labelled positions, vocabulary), in row-major order."""


class BertForPreTraining(_LanguageHead, original.BertForPreTraining):
    """transformers' class. It takes `masked_only` as `BertForMaskedLM` does."""
