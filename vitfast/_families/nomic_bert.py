"""NomicBERT, whose MLP is gated."""

from typing import Any

from transformers.models.nomic_bert import modeling_nomic_bert as original

from vitfast._families._rotary_bert import Mlp, rotary_bert_adapter
from vitfast._families._text import Rotary
from vitfast.nn import ReadsFirstRow


def _describe_mlp(mlp: Any) -> Mlp:
    return Mlp((mlp.gate_proj, mlp.up_proj), mlp.act_fn, mlp.down_proj)


class NomicBertModel(Rotary, original.NomicBertModel):
    _adapter = rotary_bert_adapter(original, "NomicBert", _describe_mlp)
    _pooler = original.NomicBertPooler


class NomicBertForSequenceClassification(ReadsFirstRow, original.NomicBertForSequenceClassification):
    pass
