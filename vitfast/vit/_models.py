"""transformers' ViT classes, with their modules and checkpoints, on the fused encoder."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.vit import modeling_vit as original
from transformers.utils import can_return_tuple

from vitfast.nn._blocks import vit_block
from vitfast.nn._drop_in import (
    DropIn,
    adopt,
    needs_original,
    output_options,
    pool,
    rows_to_compute,
    same_signature,
)
from vitfast.nn._encoder import Rows, attention_mask_4d, encode
from vitfast.nn._modules import is_plain
from vitfast.nn._sublayers import embed_patches
from vitfast.ops import check_tensor


class ViTModel(DropIn, original.ViTModel):
    """transformers' `ViTModel`. `forward` also takes `head_mask` and `skip_padding`, as `BertModel` does."""

    @same_signature(original.ViTModel.forward)
    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        bool_masked_pos: Tensor | None = None,
        interpolate_pos_encoding: bool | None = None,
        attention_mask: Tensor | None = None,
        *,
        head_mask: Tensor | None = None,
        skip_padding: bool = False,
        _rows: Rows = "all",
        **options: Any,
    ) -> Any:
        layers = [vit_block(layer) for layer in self.layers]
        if needs_original(self.config, layers, options, head_mask):
            inputs = pixel_values, bool_masked_pos, interpolate_pos_encoding, attention_mask
            return super().forward(*inputs, return_dict=True, **options)

        hidden = self._embed(pixel_values, bool_masked_pos, bool(interpolate_pos_encoding))
        encoded = encode(
            layers,
            hidden,
            attention_mask_4d(attention_mask, hidden),
            rows=rows_to_compute(_rows, skip_padding, self, self.pooler),
            final_norm=self.layernorm,
            head_mask=head_mask,
            **output_options(self.config, options),
        )
        return BaseModelOutputWithPooling(
            last_hidden_state=encoded.hidden,
            pooler_output=pool(self.pooler, encoded),
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )

    def _embed(self, images: Tensor, masked: Tensor | None, interpolate: bool) -> Tensor:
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


class ViTForImageClassification(DropIn, original.ViTForImageClassification):
    """transformers' `ViTForImageClassification`. Its last layer computes the class token only."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        adopt(self.vit, ViTModel)

    @same_signature(original.ViTForImageClassification.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, _rows="first", **kwargs)
