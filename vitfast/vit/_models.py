"""transformers' ViT classes, with their modules and checkpoints, on the fused encoder."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.models.vit import modeling_vit as original

from vitfast._families import vit_adapter
from vitfast.nn import Embedded, Fused, ReadsFirstRow, adopt, embed_patches, is_plain
from vitfast.ops import check_tensor


class ViTModel(Fused, original.ViTModel):
    """transformers' `ViTModel`. `forward` also takes `head_mask` and `skip_padding`, as `BertModel` does."""

    _adapter = vit_adapter(original, "ViT")
    _pooler = original.ViTPooler

    def _embed(
        self, pixel_values: Any, bool_masked_pos: Any, interpolate_pos_encoding: Any, attention_mask: Any
    ) -> Embedded:
        return Embedded(
            self._tokens(pixel_values, bool_masked_pos, bool(interpolate_pos_encoding)), attention_mask
        )

    def _tokens(self, images: Tensor, masked: Tensor | None, interpolate: bool) -> Tensor:
        embeddings, patches = self.embeddings, self.embeddings.patch_embeddings
        if isinstance(images, Tensor):
            images = images.to(patches.projection.weight.dtype)
        if not (
            is_plain(embeddings, original.ViTEmbeddings) and is_plain(patches, original.ViTPatchEmbeddings)
        ):
            return embeddings(images, bool_masked_pos=masked, interpolate_pos_encoding=interpolate)

        size = ("height", "width") if interpolate else embeddings.image_size
        check_tensor("pixel_values", images, ("batch", patches.num_channels, *size))
        positions = embeddings.position_embeddings
        if interpolate:
            height, width = images.shape[2:]
            tokens = 1 + (height // patches.patch_size[0]) * (width // patches.patch_size[1])
            positions = embeddings.interpolate_pos_encoding(
                positions[:, :1].expand(1, tokens, -1), height, width
            )
        hidden = embed_patches(patches.projection, images, embeddings.cls_token, positions)
        if masked is not None:
            if embeddings.mask_token is None:
                raise ValueError("bool_masked_pos needs a model that was built with use_mask_token=True")
            share = F.pad(masked.to(hidden.dtype), (1, 0))[..., None]
            hidden = hidden * (1 - share) + (embeddings.mask_token + positions) * share
        return embeddings.dropout(hidden)


class ViTForImageClassification(ReadsFirstRow, original.ViTForImageClassification):
    """transformers' `ViTForImageClassification`. Its last layer computes the class token only."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        adopt(self.vit, ViTModel)
