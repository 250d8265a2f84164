"""SigLIP 2's towers. Pictures of any shape come as rows of patches, with padding."""

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.siglip2 import modeling_siglip2 as original

from vitfast._families.clip import clip_adapter
from vitfast._families.siglip import LikeSiglipText
from vitfast.nn import Embedded, Encoded, Fused, model_output


class Siglip2TextModel(LikeSiglipText, original.Siglip2TextModel):
    _adapter = clip_adapter(original, "Siglip2", "final_layer_norm")


class Siglip2VisionModel(Fused, original.Siglip2VisionModel):
    _adapter = clip_adapter(original, "Siglip2", "post_layernorm")

    def _embed(
        self, pixel_values: Tensor, pixel_attention_mask: Tensor | None, spatial_shapes: Tensor
    ) -> Embedded:
        return Embedded(self.embeddings(pixel_values, spatial_shapes), pixel_attention_mask)

    def _output(self, encoded: Encoded, embedded: Embedded) -> BaseModelOutputWithPooling:
        pooled = self.head(encoded.hidden, embedded.mask) if self.use_head else None
        return model_output(BaseModelOutputWithPooling, encoded.hidden, pooled)
