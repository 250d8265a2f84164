"""Qwen3 as an embedder: Llama's layers, with a norm on queries and keys."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.qwen3 import modeling_qwen3 as original

from vitfast._families._llama import LikeLlama, describe_llama, llama_adapter
from vitfast.nn import Block, Embedded, Encoded, Encoder, KeyValueCache, model_output


def _describe(layer: Any) -> Block:
    attention, config = layer.self_attn, layer.self_attn.config
    slides = config.layer_types[attention.layer_idx] == "sliding_attention"
    return describe_llama(layer)._replace(
        qk_norms=(attention.q_norm, attention.k_norm),
        causal=True,
        window=config.sliding_window - 1 if slides else None,
    )


class Qwen3Model(LikeLlama, original.Qwen3Model):
    _adapter = llama_adapter(original, "Qwen3", _describe)._replace(is_causal=True)

    def _embed(  # type: ignore[override]
        self,
        encoder: Encoder,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        use_cache: bool | None,
    ) -> Embedded:
        """By default the original returns a cache, and a caller may go on from it."""
        embedded = super()._embed(encoder, input_ids, attention_mask, None, None, inputs_embeds)
        if not self._returns_cache(encoder, use_cache):
            return embedded
        return embedded._replace(cache=KeyValueCache(len(encoder.layers), is_continued=False))

    def _returns_cache(self, encoder: Encoder, use_cache: bool | None = None) -> bool:
        return bool(self.config.use_cache if use_cache is None else use_cache) and not encoder.has_checkpoint

    def _output(self, encoded: Encoded, embedded: Embedded) -> BaseModelOutputWithPast:
        if embedded.cache is None:
            return model_output(BaseModelOutputWithPast, encoded.hidden)
        cache = DynamicCache(config=self.config)
        for layer, pair in enumerate(embedded.cache.written(encoded.hidden.shape[1])):
            cache.update(*(x.to(encoded.hidden.dtype) for x in pair), layer)
        return model_output(BaseModelOutputWithPast, encoded.hidden, cache)
