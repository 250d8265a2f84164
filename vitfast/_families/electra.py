"""ELECTRA: BERT's layers, with no pooler."""

from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions
from transformers.models.electra import modeling_electra as original

from vitfast._families.bert import LikeBert, bert_adapter
from vitfast.nn import Embedded, Encoded, ReadsFirstRow, model_output


class ElectraModel(LikeBert, original.ElectraModel):
    _adapter = bert_adapter(original, "Electra", "embeddings_project")

    def _hidden(self, *inputs: Any) -> Any:
        hidden = super()._hidden(*inputs)
        return self.embeddings_project(hidden) if "embeddings_project" in self._modules else hidden

    def _output(self, encoded: Encoded, embedded: Embedded) -> Any:
        return model_output(BaseModelOutputWithPastAndCrossAttentions, encoded.hidden)


class ElectraForSequenceClassification(ReadsFirstRow, original.ElectraForSequenceClassification):
    _reader = ("classifier", original.ElectraClassificationHead)
