"""XLM-RoBERTa: BERT's layers, after embeddings of its own."""

from transformers.models.xlm_roberta import modeling_xlm_roberta as original

from vitfast._families.bert import LikeBert, bert_adapter
from vitfast.nn import ReadsFirstRow


class XLMRobertaModel(LikeBert, original.XLMRobertaModel):
    _adapter = bert_adapter(original, "XLMRoberta")
    _pooler = original.XLMRobertaPooler
    _counts_real_tokens = True


class XLMRobertaForSequenceClassification(ReadsFirstRow, original.XLMRobertaForSequenceClassification):
    _reader = ("classifier", original.XLMRobertaClassificationHead)
