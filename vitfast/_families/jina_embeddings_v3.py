"""Jina v3, whose MLP is plain."""

from typing import Any

from transformers.models.jina_embeddings_v3 import modeling_jina_embeddings_v3 as original

from vitfast._families._rotary_bert import Mlp, rotary_bert_adapter
from vitfast._families._text import Rotary
from vitfast.nn import ReadsFirstRow


def _describe_mlp(mlp: Any) -> Mlp:
    return Mlp((mlp.fc1,), mlp.activation_fn, mlp.fc2)


class JinaEmbeddingsV3Model(Rotary, original.JinaEmbeddingsV3Model):
    _adapter = rotary_bert_adapter(original, "JinaEmbeddingsV3", _describe_mlp)
    _pooler = original.JinaEmbeddingsV3Pooler


class JinaEmbeddingsV3ForSequenceClassification(
    ReadsFirstRow, original.JinaEmbeddingsV3ForSequenceClassification
):
    _reader = ("classifier", original.JinaEmbeddingsV3ClassificationHead)
