"""ModernBERT: pre-norm, with rotary positions, a window in most layers, and a gated MLP."""

from typing import Any

import torch
from transformers.models.modernbert import modeling_modernbert as original

from vitfast.nn import Adapter, Block, Branch, Embedded, Fused, check_text, checkpoint_of


def _describe(layer: Any) -> Block:
    attention, mlp = layer.attn, layer.mlp
    return Block(
        pre_norm=True,
        qkv=(attention.Wqkv,),
        head_width=attention.head_dim,
        scale=attention.head_dim**-0.5,
        attention_dropout=attention.attention_dropout if attention.training else 0.0,
        attention=Branch(attention.Wo, layer.attn_norm, (attention.out_drop,)),
        expansion=(mlp.Wi,),
        halved=True,
        activation=mlp.act,
        inner=(mlp.drop,),
        mlp=Branch(mlp.Wo, layer.mlp_norm),
        window=attention.config.sliding_window if layer.attention_type == "sliding_attention" else None,
        rotary=layer.attention_type,
        checkpoint=checkpoint_of(layer),
        config=attention.config,
    )


class ModernBertModel(Fused, original.ModernBertModel):
    _adapter = Adapter(
        "layers",
        {
            "": original.ModernBertEncoderLayer,
            "attn": original.ModernBertAttention,
            "mlp": original.ModernBertMLP,
        },
        _describe,
        final_norm="final_norm",
        calls_layers=False,
    )
    _ties_last_hidden_state = True

    def _embed(self, input_ids: Any, attention_mask: Any, position_ids: Any, inputs_embeds: Any) -> Embedded:
        check_text(input_ids, inputs_embeds, None)
        hidden = self.embeddings(input_ids=input_ids, inputs_embeds=inputs_embeds)
        if position_ids is None:
            position_ids = torch.arange(hidden.shape[1], device=hidden.device)[None]
        turns = {kind: self.rotary_emb(hidden, position_ids, kind) for kind in set(self.config.layer_types)}
        return Embedded(hidden, attention_mask, turns=turns)
