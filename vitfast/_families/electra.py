"""ELECTRA: BERT's layers, with no pooler."""

from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions
from transformers.models.electra import modeling_electra as original

from vitfast.bert import LikeBert, bert_adapter
from vitfast.nn import Encoded, ReadsFirstRow


class ElectraModel(LikeBert, original.ElectraModel):
    _adapter = bert_adapter(original, "Electra")

    def _output(self, encoded: Encoded) -> Any:
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=encoded.hidden)


class ElectraForSequenceClassification(ReadsFirstRow, original.ElectraForSequenceClassification):
    _reader = ("classifier", original.ElectraClassificationHead)
