"""Llama's layout, in EuroBERT and Qwen3: RMSNorm first, rotary positions, grouped heads, a gated MLP."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from vitfast._families._text import ROTARY, Rotary, configured_layers
from vitfast.nn import Adapter, Block, Branch, Embeddings, checkpoint_of


def describe_llama(layer: Any) -> Block:
    attention, mlp = layer.self_attn, layer.mlp
    return Block(
        pre_norm=True,
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
        head_width=attention.head_dim,
        scale=attention.scaling,
        attention_dropout=attention.attention_dropout if attention.training else 0.0,
        attention=Branch(attention.o_proj, layer.input_layernorm),
        expansion=(mlp.gate_proj, mlp.up_proj),
        activation=mlp.act_fn,
        mlp=Branch(mlp.down_proj, layer.post_attention_layernorm),
        rotary=ROTARY,
        checkpoint=checkpoint_of(layer),
        config=attention.config,
    )


def llama_adapter(modeling: ModuleType, prefix: str, describe: Callable[[Any], Block]) -> Adapter:
    parts = {"": "DecoderLayer", "self_attn": "Attention", "mlp": "MLP"}
    return Adapter(
        "layers",
        {path: getattr(modeling, prefix + name) for path, name in parts.items()},
        describe,
        final_norm="norm",
        embeddings=Embeddings({}, {"input_ids": "embed_tokens"}),
        calls_layers=False,
        order=configured_layers,
    )


class LikeLlama(Rotary):
    _ties_last_hidden_state = True

    def _hidden(self: Any, ids: Any, types: Any, positions: Any, embeds: Any) -> Tensor:
        return self.embed_tokens(ids) if embeds is None else embeds
