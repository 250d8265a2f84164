"""SigLIP's two towers: CLIP's layers, with no class token. The text tower pools at its last position."""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.siglip import modeling_siglip as original

from vitfast._families.clip import clip_adapter
from vitfast.nn import Embedded, Encoded, Fused, check_text, model_output


class LikeSiglipText(Fused):
    def _embed(
        self: Any, input_ids: Any, attention_mask: Tensor | None, position_ids: Tensor | None
    ) -> Embedded:
        ids = input_ids if input_ids is None else input_ids.view(-1, input_ids.shape[-1])
        check_text(ids, None)
        hidden = self.embeddings(input_ids=ids, position_ids=position_ids)
        return Embedded(hidden, attention_mask, pooled_at=-1)

    def _output(self: Any, encoded: Encoded, embedded: Embedded) -> BaseModelOutputWithPooling:
        pooled = self.head(encoded.first)
        return model_output(BaseModelOutputWithPooling, encoded.hidden, pooled)


class SiglipTextModel(LikeSiglipText, original.SiglipTextModel):
    _adapter = clip_adapter(original, "Siglip", "final_layer_norm")


class SiglipVisionModel(Fused, original.SiglipVisionModel):
    _adapter = clip_adapter(original, "Siglip", "post_layernorm")

    def _embed(self, pixel_values: Any, interpolate_pos_encoding: Any) -> Embedded:
        return Embedded(
            self.embeddings(pixel_values, interpolate_pos_encoding=bool(interpolate_pos_encoding))
        )

    def _output(self, encoded: Encoded, embedded: Embedded) -> Any:
        pooled = self.head(encoded.hidden) if self.use_head else None
        return model_output(BaseModelOutputWithPooling, encoded.hidden, pooled)
