"""ViLT: ViT's layers, on a text's tokens and then a picture's patches."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.vilt import modeling_vilt as original

from vitfast.nn import (
    Adapter,
    Block,
    Branch,
    Embedded,
    ForwardsOptions,
    Fused,
    ReadsFirstRow,
    check_text,
    checkpoint_of,
)


def _describe(layer: Any) -> Block:
    attention, attended, output = layer.attention.attention, layer.attention.output, layer.output
    return Block(
        pre_norm=True,
        qkv=(attention.query, attention.key, attention.value),
        head_width=attention.attention_head_size,
        scale=attention.attention_head_size**-0.5,
        attention_dropout=attention.dropout,
        attention=Branch(attended.dense, layer.layernorm_before, (attended.dropout,)),
        expansion=(layer.intermediate.dense,),
        activation=layer.intermediate.intermediate_act_fn,
        mlp=Branch(output.dense, layer.layernorm_after, (output.dropout,)),
        checkpoint=checkpoint_of(layer),
    )


class ViltModel(Fused, original.ViltModel):
    _adapter = Adapter(
        "encoder.layer",
        {
            "": original.ViltLayer,
            "attention": original.ViltAttention,
            "attention.attention": original.ViltSelfAttention,
            "attention.output": original.ViltSelfOutput,
            "intermediate": original.ViltIntermediate,
            "output": original.ViltOutput,
        },
        _describe,
        {"encoder": original.ViltEncoder},
        "layernorm",
        calls_layers=False,
    )
    _pooler = original.ViltPooler
    _tuple_has_pooler = True

    def _embed(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        pixel_values: Tensor | None,
        pixel_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        image_embeds: Tensor | None,
        image_token_type_idx: int | None,
    ) -> Embedded:
        text = check_text(input_ids, inputs_embeds)
        pictures = [x for x in (pixel_values, image_embeds) if x is not None]
        if len(pictures) != 1 or len(pictures[0]) != len(text):
            raise ValueError(
                "give exactly one of pixel_values and image_embeds, with a picture for each text"
            )
        ones, size = text.new_ones((), dtype=torch.float32), self.config.image_size
        hidden, mask = self.embeddings(
            input_ids,
            ones.repeat(text.shape[:2]) if attention_mask is None else attention_mask,
            token_type_ids,
            pixel_values,
            ones.repeat(len(text), size, size) if pixel_mask is None else pixel_mask,
            inputs_embeds,
            image_embeds,
            image_token_type_idx=image_token_type_idx,
        )
        return Embedded(hidden, mask)


class ViltForQuestionAnswering(ReadsFirstRow, ForwardsOptions, original.ViltForQuestionAnswering):
    pass


class ViltForImageAndTextRetrieval(ReadsFirstRow, ForwardsOptions, original.ViltForImageAndTextRetrieval):
    pass


class ViltForImagesAndTextClassification(
    ReadsFirstRow, ForwardsOptions, original.ViltForImagesAndTextClassification
):
    pass


class ViltForMaskedLM(ForwardsOptions, original.ViltForMaskedLM):
    pass


class ViltForTokenClassification(ForwardsOptions, original.ViltForTokenClassification):
    pass
