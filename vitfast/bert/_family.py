"""BERT's layout, which RoBERTa and ELECTRA share under other class names."""

from types import ModuleType
from typing import Any

from torch import Tensor
from transformers.masking_utils import create_bidirectional_mask
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from vitfast.nn import Adapter, Block, Branch, Embedded, Encoded, Fused, check_text, checkpoint_of, pool

_LAYER_PARTS = {
    "": "Layer",
    "attention": "Attention",
    "attention.self": "SelfAttention",
    "attention.output": "SelfOutput",
    "intermediate": "Intermediate",
    "output": "Output",
}


def bert_adapter(modeling: ModuleType, prefix: str) -> Adapter:
    classes = {path: getattr(modeling, prefix + name) for path, name in _LAYER_PARTS.items()}
    return Adapter("encoder.layer", classes, _describe, {"encoder": getattr(modeling, prefix + "Encoder")})


def _describe(layer: Any) -> Block:
    attention, attended, output = layer.attention.self, layer.attention.output, layer.output
    return Block(
        pre_norm=False,
        qkv=(attention.query, attention.key, attention.value),
        head_width=attention.attention_head_size,
        scale=attention.scaling,
        attention_dropout=attention.dropout.p if attention.training else 0.0,
        attention=Branch(attended.dense, attended.LayerNorm, (attended.dropout,)),
        expansion=(layer.intermediate.dense,),
        activation=layer.intermediate.intermediate_act_fn,
        mlp=Branch(output.dense, output.LayerNorm, (output.dropout,)),
        checkpoint=checkpoint_of(layer),
        config=attention.config,
        unsupported="causal attention (is_causal)" if attention.is_causal else None,
    )


class LikeBert(Fused):
    def _embed(
        self: Any,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
    ) -> Embedded:
        embeddings = self.embeddings
        check_text(
            input_ids, inputs_embeds, self.config.max_position_embeddings if position_ids is None else None
        )
        hidden = embeddings(
            input_ids=input_ids,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
        )
        if "embeddings_project" in self._modules:  # a small ELECTRA's
            hidden = self.embeddings_project(hidden)
        if attention_mask is None and position_ids is not None:  # positions that restart mark separate texts
            attention_mask = create_bidirectional_mask(self.config, hidden, None, position_ids=position_ids)
        return Embedded(hidden, attention_mask)

    def _output(self: Any, encoded: Encoded) -> Any:
        pooled = pool(self.pooler, encoded)
        return BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=encoded.hidden, pooler_output=pooled
        )
