"""DistilBERT: post-norm, with no dropout after attention."""

from typing import Any

from transformers.models.distilbert import modeling_distilbert as original

from vitfast.nn import Adapter, Block, Branch, Embedded, Fused, ReadsFirstRow, check_text, checkpoint_of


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


class DistilBertModel(Fused, original.DistilBertModel):
    _adapter = Adapter(
        "transformer.layer",
        {"": original.TransformerBlock, "attention": original.DistilBertSelfAttention, "ffn": original.FFN},
        _describe,
        {"transformer": original.Transformer},
    )

    def _embed(self, input_ids: Any, attention_mask: Any, inputs_embeds: Any, position_ids: Any) -> Embedded:
        check_text(
            input_ids, inputs_embeds, self.config.max_position_embeddings if position_ids is None else None
        )
        return Embedded(self.embeddings(input_ids, inputs_embeds, position_ids), attention_mask)


class DistilBertForSequenceClassification(ReadsFirstRow, original.DistilBertForSequenceClassification):
    pass
