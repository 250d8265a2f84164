"""CamemBERT: RoBERTa under other class names."""

from transformers.models.camembert import modeling_camembert as original

from vitfast._families.bert import LikeBert, bert_adapter
from vitfast.nn import ReadsFirstRow


class CamembertModel(LikeBert, original.CamembertModel):
    _adapter = bert_adapter(original, "Camembert")
    _pooler = original.CamembertPooler
    _counts_real_tokens = True


class CamembertForSequenceClassification(ReadsFirstRow, original.CamembertForSequenceClassification):
    _reader = ("classifier", original.CamembertClassificationHead)
