"""CLIP's two towers: pre-norm. The text tower is causal, and pools at the end-of-text token."""

from types import ModuleType
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.clip import modeling_clip as original

from vitfast.nn import (
    Adapter,
    Block,
    Branch,
    Embedded,
    Encoded,
    Fused,
    check_text,
    checkpoint_of,
    model_output,
    normalize,
)

_LEGACY_END = 2  # old configs name this token, and mean the highest id


def clip_adapter(modeling: ModuleType, prefix: str, final_norm: str | None, causal: bool = False) -> Adapter:
    def describe(layer: Any) -> Block:
        attention, mlp = layer.self_attn, layer.mlp
        return Block(
            pre_norm=True,
            qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
            head_width=attention.head_dim,
            scale=attention.scale,
            attention_dropout=attention.dropout if attention.training else 0.0,
            attention=Branch(attention.out_proj, layer.layer_norm1),
            expansion=(mlp.fc1,),
            activation=mlp.activation_fn,
            mlp=Branch(mlp.fc2, layer.layer_norm2),
            causal=causal,
            checkpoint=checkpoint_of(layer),
            config=attention.config,
        )

    parts = {"": "EncoderLayer", "self_attn": "Attention", "mlp": "MLP"}
    classes = {path: getattr(modeling, prefix + name) for path, name in parts.items()}
    outer = {"encoder": getattr(modeling, prefix + "Encoder")}
    return Adapter("encoder.layers", classes, describe, outer, final_norm, calls_layers=not causal)


class CLIPTextModel(Fused, original.CLIPTextModel):
    _adapter = clip_adapter(original, "CLIP", "final_layer_norm", causal=True)

    def _embed(self, input_ids: Any, attention_mask: Any, position_ids: Any) -> Embedded:
        ids: Any = input_ids if input_ids is None else input_ids.view(-1, input_ids.shape[-1])
        check_text(ids, None)
        ends = ids if self.eos_token_id == _LEGACY_END else (ids == self.eos_token_id).int()
        return Embedded(
            self.embeddings(input_ids=ids, position_ids=position_ids),
            attention_mask,
            pooled_at=ends.argmax(1),
        )

    def _output(self, encoded: Encoded, embedded: Embedded) -> BaseModelOutputWithPooling:
        return model_output(BaseModelOutputWithPooling, encoded.hidden, encoded.first)


class CLIPVisionModel(Fused, original.CLIPVisionModel):
    _adapter = clip_adapter(original, "CLIP", None)

    def _embed(self, pixel_values: Any, interpolate_pos_encoding: Any) -> Embedded:
        hidden = self.embeddings(pixel_values, interpolate_pos_encoding=bool(interpolate_pos_encoding))
        return Embedded(normalize(self.pre_layrnorm, hidden))

    def _output(self, encoded: Encoded, embedded: Embedded) -> Any:
        pooled = self.post_layernorm(encoded.first)
        return model_output(BaseModelOutputWithPooling, encoded.hidden, pooled)
