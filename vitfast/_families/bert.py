"""BERT's layout, which many families share under other class names."""

from types import ModuleType
from typing import Any

from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from vitfast._families._text import Text, bert_embeddings
from vitfast.nn import Adapter, Block, Branch, Embedded, Encoded, checkpoint_of, model_output, pool

_LAYER_PARTS = {
    "": "Layer",
    "attention": "Attention",
    "attention.self": "SelfAttention",
    "attention.output": "SelfOutput",
    "intermediate": "Intermediate",
    "output": "Output",
}


def bert_adapter(modeling: ModuleType, prefix: str, *after_embeddings: str) -> Adapter:
    return Adapter(
        "encoder.layer",
        {path: getattr(modeling, prefix + name) for path, name in _LAYER_PARTS.items()},
        _describe,
        {"encoder": getattr(modeling, prefix + "Encoder")},
        embeddings=bert_embeddings(getattr(modeling, prefix + "Embeddings"), *after_embeddings),
    )


def eager_bert_adapter(modeling: ModuleType, prefix: str) -> Adapter:
    """For an older copy, which computes its own attention, and whose layers take and give more."""
    return bert_adapter(modeling, prefix)._replace(describe=_describe_eager, calls_layers=False)


def _describe(layer: Any) -> Block:
    attention = layer.attention.self
    dropout = attention.dropout.p if attention.training else 0.0
    return _block(layer, attention.scaling, dropout, attention.config)


def _describe_eager(layer: Any) -> Block:
    attention = layer.attention.self
    return _block(layer, attention.attention_head_size**-0.5, attention.dropout, None)


def _block(layer: Any, scale: float, dropout: float | nn.Module, config: object) -> Block:
    attention, attended, output = layer.attention.self, layer.attention.output, layer.output
    return Block(
        pre_norm=False,
        qkv=(attention.query, attention.key, attention.value),
        head_width=attention.attention_head_size,
        scale=scale,
        attention_dropout=dropout,
        attention=Branch(attended.dense, attended.LayerNorm, (attended.dropout,)),
        expansion=(layer.intermediate.dense,),
        activation=layer.intermediate.intermediate_act_fn,
        mlp=Branch(output.dense, output.LayerNorm, (output.dropout,)),
        checkpoint=checkpoint_of(layer),
        config=config,
    )


class LikeBert(Text):
    _parts_texts = True

    def _output(self: Any, encoded: Encoded, embedded: Embedded) -> Any:
        pooled = pool(self.pooler, encoded)
        return model_output(BaseModelOutputWithPoolingAndCrossAttentions, encoded.hidden, pooled)
