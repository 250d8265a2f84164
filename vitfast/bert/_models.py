"""transformers' BERT classes, with their modules and checkpoints, on the fused encoder.

The heads keep transformers' forward pass, and only tell `BertModel` which rows they read.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.masking_utils import create_bidirectional_mask
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions
from transformers.models.bert import modeling_bert as original
from transformers.utils import can_return_tuple

from vitfast.nn._blocks import bert_block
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
from vitfast.nn._packing import picked

_IGNORED_LABEL = -100


class BertModel(DropIn, original.BertModel):
    """transformers' `BertModel`. `forward` also takes two keywords, here and in every head:

    head_mask: (heads) or (layers,heads), a factor on the attention weights.
    skip_padding: do no work on padded positions, and give zeros there instead of transformers' values.
    """

    @same_signature(original.BertModel.forward)
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *decoder_inputs: Any,
        head_mask: Tensor | None = None,
        skip_padding: bool = False,
        _rows: Rows = "all",
        **options: Any,
    ) -> Any:
        reason = None
        if any(value is not None for value in decoder_inputs):
            reason = "it was given a decoder's inputs"
        elif not is_plain(self.encoder, original.BertEncoder):
            reason = "its encoder is hooked or replaced"
        layers = [] if reason else [bert_block(layer) for layer in self.encoder.layer]
        if needs_original(self.config, layers, options, head_mask, reason):
            inputs = input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, *decoder_inputs
            output = super().forward(*inputs, return_dict=True, **options)
            if isinstance(_rows, Tensor):
                output.last_hidden_state = output.last_hidden_state[_rows]
            return output

        hidden = self._embed(input_ids, token_type_ids, position_ids, inputs_embeds)
        if attention_mask is None and position_ids is not None:  # positions that restart mark separate texts
            attention_mask = create_bidirectional_mask(self.config, hidden, None, position_ids=position_ids)
        rows = rows_to_compute(_rows, skip_padding, self, self.pooler)
        mask = attention_mask_4d(attention_mask, hidden)
        encoded = encode(
            layers, hidden, mask, rows=rows, head_mask=head_mask, **output_options(self.config, options)
        )
        return BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=encoded.hidden,
            pooler_output=pool(self.pooler, encoded),
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )

    def _embed(
        self, ids: Tensor | None, types: Tensor | None, positions: Tensor | None, embeds: Tensor | None
    ) -> Tensor:
        name, tokens = ("input_ids", ids) if embeds is None else ("inputs_embeds", embeds)
        if tokens is None or (ids is not None and embeds is not None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        if tokens.dim() != (2 if embeds is None else 3):
            raise ValueError(
                f"{name} must have a batch and a token dimension, but has shape {tuple(tokens.shape)}"
            )
        if positions is None and tokens.shape[1] > (limit := self.embeddings.position_ids.shape[1]):
            raise ValueError(f"{name} has {tokens.shape[1]} tokens, but the model has only {limit} positions")
        return self.embeddings(
            input_ids=ids, token_type_ids=types, position_ids=positions, inputs_embeds=embeds
        )


class _Head(DropIn):
    bert: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        adopt(self.bert, BertModel)


class BertForSequenceClassification(_Head, original.BertForSequenceClassification):
    """transformers' class. It skips padding, and its last layer computes the class token only."""

    @same_signature(original.BertForSequenceClassification.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, _rows="first", **kwargs)


class _LanguageHead(_Head):
    @can_return_tuple
    def _labelled_only(
        self,
        *args: Any,
        labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if labels is None:
            raise ValueError("masked_only=True needs labels, passed by keyword")
        rows = labels != _IGNORED_LABEL
        output = super().forward(*args, _rows=rows, return_dict=True, **kwargs)  # type: ignore[misc]
        loss = F.cross_entropy(output[0], picked(labels, rows, len(output[0])))
        if (pairs := output.get("seq_relationship_logits")) is None:
            return type(output)(loss, **output)
        if next_sentence_label is None:  # as in transformers, both labels or no loss
            return output
        return type(output)(loss + F.cross_entropy(pairs, next_sentence_label.flatten()), **output)


class BertForMaskedLM(_LanguageHead, original.BertForMaskedLM):
    """transformers' class. With `masked_only=True` the loss is the same, padding is skipped, and `logits` is
    (labelled positions, vocabulary), in row-major order."""

    @same_signature(original.BertForMaskedLM.forward)
    def forward(self, *args: Any, masked_only: bool = False, **kwargs: Any) -> Any:
        return (self._labelled_only if masked_only else super().forward)(*args, **kwargs)


class BertForPreTraining(_LanguageHead, original.BertForPreTraining):
    """transformers' class. It takes `masked_only` as `BertForMaskedLM` does."""

    @same_signature(original.BertForPreTraining.forward)
    def forward(self, *args: Any, masked_only: bool = False, **kwargs: Any) -> Any:
        return (self._labelled_only if masked_only else super().forward)(*args, **kwargs)
