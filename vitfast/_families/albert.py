"""ALBERT: post-norm, with a few groups of layers that each run many times."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.albert import modeling_albert as original

from vitfast._families._text import Text, bert_embeddings
from vitfast.nn import Adapter, Block, Branch, Embedded, Encoded, ReadsFirstRow, model_output


def _describe(layer: Any) -> Block:
    attention = layer.attention
    return Block(
        pre_norm=False,
        qkv=(attention.query, attention.key, attention.value),
        head_width=attention.attention_head_size,
        scale=attention.scaling,
        attention_dropout=attention.attention_dropout.p if attention.training else 0.0,
        attention=Branch(attention.dense, attention.LayerNorm, (attention.output_dropout,)),
        expansion=(layer.ffn,),
        activation=layer.activation,
        mlp=Branch(layer.ffn_output, layer.full_layer_layer_norm),
        config=attention.config,
    )


def _order(model: Any) -> list[nn.Module]:
    config, groups = model.encoder.config, model.encoder.albert_layer_groups
    repeats = config.num_hidden_layers / config.num_hidden_groups
    return [
        layer for i in range(config.num_hidden_layers) for layer in groups[int(i / repeats)].albert_layers
    ]


class AlbertModel(Text, original.AlbertModel):
    _adapter = Adapter(
        "encoder.albert_layer_groups",
        {"": original.AlbertLayer, "attention": original.AlbertAttention},
        _describe,
        {"encoder": original.AlbertTransformer, "encoder.albert_layer_groups.*": original.AlbertLayerGroup},
        embeddings=bert_embeddings(original.AlbertEmbeddings, "encoder.embedding_hidden_mapping_in"),
        order=_order,
    )
    _pooler = nn.Linear

    def _hidden(self, *inputs: Tensor | None) -> Tensor:
        return self.encoder.embedding_hidden_mapping_in(super()._hidden(*inputs))

    def _output(self, encoded: Encoded, embedded: Embedded) -> BaseModelOutputWithPooling:
        pooled = None if self.pooler is None else self.pooler_activation(self.pooler(encoded.first))
        return model_output(BaseModelOutputWithPooling, encoded.hidden, pooled)


class AlbertForSequenceClassification(ReadsFirstRow, original.AlbertForSequenceClassification):
    pass
