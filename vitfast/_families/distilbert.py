"""DistilBERT: post-norm, with no dropout after attention."""

from typing import Any

from transformers.models.distilbert import modeling_distilbert as original

from vitfast._families._text import Text, bert_embeddings
from vitfast.nn import Adapter, Block, Branch, ReadsFirstRow, checkpoint_of


def _describe(layer: Any) -> Block:
    attention, mlp = layer.attention, layer.ffn
    return Block(
        pre_norm=False,
        qkv=(attention.q_lin, attention.k_lin, attention.v_lin),
        head_width=attention.attention_head_size,
        scale=attention.scaling,
        attention_dropout=attention.dropout.p if attention.training else 0.0,
        attention=Branch(attention.out_lin, layer.sa_layer_norm),
        expansion=(mlp.lin1,),
        activation=mlp.activation,
        mlp=Branch(mlp.lin2, layer.output_layer_norm, (mlp.dropout,)),
        checkpoint=checkpoint_of(layer),
        config=attention.config,
    )


class DistilBertModel(Text, original.DistilBertModel):
    _adapter = Adapter(
        "transformer.layer",
        {"": original.TransformerBlock, "attention": original.DistilBertSelfAttention, "ffn": original.FFN},
        _describe,
        {"transformer": original.Transformer},
        embeddings=bert_embeddings(original.Embeddings),
    )

    def _hidden(self, ids: Any, types: Any, positions: Any, embeds: Any) -> Any:
        return self.embeddings(ids, embeds, positions)


class DistilBertForSequenceClassification(ReadsFirstRow, original.DistilBertForSequenceClassification):
    pass
