"""GTE, whose MLP is gated, with a dropout inside."""

from typing import Any

from transformers.models.gte import modeling_gte as original

from vitfast._families._rotary_bert import Mlp, rotary_bert_adapter
from vitfast._families._text import Rotary
from vitfast.nn import ReadsFirstRow


def _describe_mlp(mlp: Any) -> Mlp:
    return Mlp((mlp.gate_proj, mlp.up_proj), mlp.act_fn, mlp.down_proj, (mlp.dropout,))


class GteModel(Rotary, original.GteModel):
    _adapter = rotary_bert_adapter(original, "Gte", _describe_mlp)
    _pooler = original.GtePooler


class GteForSequenceClassification(ReadsFirstRow, original.GteForSequenceClassification):
    pass
