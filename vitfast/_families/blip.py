"""BLIP's vision tower: CLIP's layers, with one projection for queries, keys and values."""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.blip import modeling_blip as original

from vitfast.nn import Adapter, Block, Branch, Embedded, Encoded, Fused, checkpoint_of, model_output


def _describe(layer: Any) -> Block:
    attention, mlp = layer.self_attn, layer.mlp
    return Block(
        pre_norm=True,
        qkv=(attention.qkv,),
        head_width=attention.head_dim,
        scale=attention.scale,
        attention_dropout=attention.dropout,
        attention=Branch(attention.projection, layer.layer_norm1),
        expansion=(mlp.fc1,),
        activation=mlp.activation_fn,
        mlp=Branch(mlp.fc2, layer.layer_norm2),
        checkpoint=checkpoint_of(layer),
    )


class BlipVisionModel(Fused, original.BlipVisionModel):
    _adapter = Adapter(
        "encoder.layers",
        {"": original.BlipEncoderLayer, "self_attn": original.BlipAttention, "mlp": original.BlipMLP},
        _describe,
        {"encoder": original.BlipEncoder},
        "post_layernorm",
        calls_layers=False,
    )

    def _embed(self, pixel_values: Tensor | None, interpolate_pos_encoding: bool | None) -> Embedded:
        if pixel_values is None:
            raise ValueError("give pixel_values")
        return Embedded(
            self.embeddings(pixel_values, interpolate_pos_encoding=bool(interpolate_pos_encoding))
        )

    def _output(self, encoded: Encoded, embedded: Embedded) -> BaseModelOutputWithPooling:
        pooled = self.post_layernorm(encoded.first)  # a second time, as the original does
        return model_output(BaseModelOutputWithPooling, encoded.hidden, pooled)
