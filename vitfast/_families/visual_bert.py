"""VisualBERT: BERT's layers, on a text's tokens and then a picture's regions."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.visual_bert import modeling_visual_bert as original

from vitfast._families.bert import eager_bert_adapter
from vitfast.nn import Embedded, Encoder, ForwardsOptions, Fused, ReadsFirstRow, Refusal, check_text


class VisualBertModel(Fused, original.VisualBertModel):
    _adapter = eager_bert_adapter(original, "VisualBert")._replace(embeddings=None)
    _pooler = original.VisualBertPooler
    _tuple_has_pooler = True

    def _embed(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        visual_embeds: Tensor | None,
        visual_attention_mask: Tensor | None,
        visual_token_type_ids: Tensor | None,
        image_text_alignment: Tensor | None,
    ) -> Embedded:
        parts = (check_text(input_ids, inputs_embeds), attention_mask), (visual_embeds, visual_attention_mask)
        masks = [x.new_ones(x.shape[:2]) if mask is None else mask for x, mask in parts if x is not None]
        hidden = self.embeddings(
            input_ids=input_ids,
            position_ids=position_ids,
            token_type_ids=token_type_ids,
            inputs_embeds=inputs_embeds,
            visual_embeds=visual_embeds,
            visual_token_type_ids=visual_token_type_ids,
            image_text_alignment=image_text_alignment,
        )
        return Embedded(hidden, torch.cat(masks, dim=-1))

    def _refusal(self, encoder: Encoder, inputs: dict[str, Any], outputs: dict[str, Any]) -> Refusal | None:
        if self.bypass_transformer:
            return Refusal("its config sets bypass_transformer")
        return super()._refusal(encoder, inputs, outputs)


class VisualBertForMultipleChoice(ReadsFirstRow, ForwardsOptions, original.VisualBertForMultipleChoice):
    pass


class VisualBertForVisualReasoning(ReadsFirstRow, ForwardsOptions, original.VisualBertForVisualReasoning):
    pass


class VisualBertForPreTraining(ForwardsOptions, original.VisualBertForPreTraining):
    pass


class VisualBertForQuestionAnswering(ForwardsOptions, original.VisualBertForQuestionAnswering):
    pass


class VisualBertForRegionToPhraseAlignment(ForwardsOptions, original.VisualBertForRegionToPhraseAlignment):
    pass
