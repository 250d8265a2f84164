"""MPNet: post-norm, with one bias for relative positions that every layer adds to its scores."""

from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.mpnet import modeling_mpnet as original

from vitfast.nn import Adapter, Block, Branch, Embedded, Encoded, Fused, check_text, pool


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


class MPNetModel(Fused, original.MPNetModel):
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
        calls_layers=False,
    )
    _pooler = original.MPNetPooler

    def _embed(self, input_ids: Any, attention_mask: Any, position_ids: Any, inputs_embeds: Any) -> Embedded:
        check_text(
            input_ids, inputs_embeds, self.config.max_position_embeddings if position_ids is None else None
        )
        hidden = self.embeddings(input_ids=input_ids, position_ids=position_ids, inputs_embeds=inputs_embeds)
        return Embedded(hidden, attention_mask, bias=self.encoder.compute_position_bias(hidden[:1]))

    def _output(self, encoded: Encoded) -> Any:
        return BaseModelOutputWithPooling(
            last_hidden_state=encoded.hidden, pooler_output=pool(self.pooler, encoded)
        )

    def _as_tuple(self, output: Any) -> tuple[Any, ...]:
        return output.to_tuple() if self.pooler is not None else (output[0], None, *output[1:])
