"""ModernBERT: pre-norm, with rotary positions, a window in most layers, and a gated MLP."""

from typing import Any

import torch
from transformers.models.modernbert import modeling_modernbert as original

from vitfast._families._text import Text
from vitfast.nn import Adapter, Block, Branch, Embeddings, checkpoint_of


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


class ModernBertModel(Text, original.ModernBertModel):
    _adapter = Adapter(
        "layers",
        {
            "": original.ModernBertEncoderLayer,
            "attn": original.ModernBertAttention,
            "mlp": original.ModernBertMLP,
        },
        _describe,
        final_norm="final_norm",
        embeddings=Embeddings(
            {"embeddings": original.ModernBertEmbeddings},
            {"input_ids": "embeddings.tok_embeddings"},
            ("embeddings.norm", "embeddings.drop"),
        ),
        calls_layers=False,
    )
    _ties_last_hidden_state = True

    def _hidden(self, ids: Any, types: Any, positions: Any, embeds: Any) -> Any:
        return self.embeddings(input_ids=ids, inputs_embeds=embeds)

    def _relative(self, like: Any, length: int, positions: Any) -> dict[str, Any]:
        positions = torch.arange(length, device=like.device)[None] if positions is None else positions
        return {
            "rotary": {kind: self.rotary_emb(like, positions, kind) for kind in set(self.config.layer_types)}
        }
