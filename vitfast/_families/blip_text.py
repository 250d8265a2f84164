"""BLIP's text tower, in the calls where it is BERT: with no cross-attention, and not as a decoder."""

from typing import Any

from torch import Tensor
from transformers.models.blip import modeling_blip_text as original

from vitfast._families.bert import LikeBert, eager_bert_adapter
from vitfast.nn import Encoder, Refusal


class BlipTextModel(LikeBert, original.BlipTextModel):
    _adapter = eager_bert_adapter(original, "BlipText")
    _pooler = original.BlipTextPooler
    _parts_texts = _heeds_is_decoder = False

    def _hidden(self, ids: Any, types: Any, positions: Any, embeds: Any) -> Tensor:
        return self.embeddings(input_ids=ids, position_ids=positions, inputs_embeds=embeds)

    def _refusal(self, encoder: Encoder, inputs: dict[str, Any], outputs: dict[str, Any]) -> Refusal | None:
        if self.training and outputs.get("output_attentions"):
            return Refusal("it gives its attention's weights before their dropout")
        return super()._refusal(encoder, inputs | {"is_decoder": inputs.get("is_decoder") or None}, outputs)
