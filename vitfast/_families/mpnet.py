"""MPNet: post-norm, with one bias for relative positions that every layer adds to its scores."""

from typing import Any

from transformers.models.mpnet import modeling_mpnet as original

from vitfast._families._text import Text, bert_embeddings
from vitfast.nn import Adapter, Block, Branch, ForwardsOptions, ReadsFirstRow


def _describe(layer: Any) -> Block:
    attention, output = layer.attention.attn, layer.output
    return Block(
        pre_norm=False,
        qkv=(attention.q, attention.k, attention.v),
        head_width=attention.attention_head_size,
        scale=attention.attention_head_size**-0.5,
        attention_dropout=attention.dropout,
        attention=Branch(attention.o, layer.attention.LayerNorm, (layer.attention.dropout,)),
        expansion=(layer.intermediate.dense,),
        activation=layer.intermediate.intermediate_act_fn,
        mlp=Branch(output.dense, output.LayerNorm, (output.dropout,)),
    )


class MPNetModel(Text, original.MPNetModel):
    _adapter = Adapter(
        "encoder.layer",
        {
            "": original.MPNetLayer,
            "attention": original.MPNetAttention,
            "attention.attn": original.MPNetSelfAttention,
            "intermediate": original.MPNetIntermediate,
            "output": original.MPNetOutput,
        },
        _describe,
        {"encoder": original.MPNetEncoder},
        embeddings=bert_embeddings(original.MPNetEmbeddings),
        calls_layers=False,
    )
    _pooler = original.MPNetPooler
    _counts_real_tokens = True
    _tuple_has_pooler = True

    def _hidden(self, ids: Any, types: Any, positions: Any, embeds: Any) -> Any:
        return self.embeddings(input_ids=ids, position_ids=positions, inputs_embeds=embeds)

    def _positions(self, ids: Any) -> Any:
        return original.create_position_ids_from_input_ids(ids, self.embeddings.padding_idx)

    def _relative(self, like: Any, length: int, positions: Any) -> dict[str, Any]:
        return {"bias": self.encoder.compute_position_bias(like.new_empty(1, length, 0))}


class MPNetForMaskedLM(ForwardsOptions, original.MPNetForMaskedLM):
    pass


class MPNetForSequenceClassification(ReadsFirstRow, ForwardsOptions, original.MPNetForSequenceClassification):
    _reader = ("classifier", original.MPNetClassificationHead)


class MPNetForMultipleChoice(ForwardsOptions, original.MPNetForMultipleChoice):
    pass


class MPNetForTokenClassification(ForwardsOptions, original.MPNetForTokenClassification):
    pass


class MPNetForQuestionAnswering(ForwardsOptions, original.MPNetForQuestionAnswering):
    pass
