"""DeiT: ViT's layers, with a distillation token beside the class token."""

from typing import Any

from transformers.models.deit import modeling_deit as original

from vitfast._families.vit import vit_adapter
from vitfast.nn import Embedded, Fused, ReadsFirstRow


class DeiTModel(Fused, original.DeiTModel):
    _adapter = vit_adapter(original, "DeiT")
    _pooler = original.DeiTPooler

    def _embed(
        self, pixel_values: Any, bool_masked_pos: Any, interpolate_pos_encoding: Any, attention_mask: Any
    ) -> Embedded:
        images = pixel_values.to(self.embeddings.patch_embeddings.projection.weight.dtype)
        hidden = self.embeddings(
            images, bool_masked_pos=bool_masked_pos, interpolate_pos_encoding=interpolate_pos_encoding
        )
        return Embedded(hidden, attention_mask)


class DeiTForImageClassification(ReadsFirstRow, original.DeiTForImageClassification):
    pass
