"""RoBERTa: BERT's layers, after embeddings of its own."""

from transformers.models.roberta import modeling_roberta as original

from vitfast._families.bert import LikeBert, bert_adapter
from vitfast.nn import ReadsFirstRow


class RobertaModel(LikeBert, original.RobertaModel):
    _adapter = bert_adapter(original, "Roberta")
    _pooler = original.RobertaPooler
    _counts_real_tokens = True


class RobertaForSequenceClassification(ReadsFirstRow, original.RobertaForSequenceClassification):
    _reader = ("classifier", original.RobertaClassificationHead)
