"""The two classes that predict tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.bert.modeling_bert import BertPredictionHeadTransform

from vitfast.nn import pack_projection, picked, project
from vitfast.oscar._config import BertConfig
from vitfast.oscar._decoding.generate import Generation
from vitfast.oscar._encoder import BertImgModel, layer_config
from vitfast.oscar._losses import IGNORED, CaptionLoss, caption_loss, token_loss, widened
from vitfast.oscar._pretrained import Pretrained


class TokenHead(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.transform = BertPredictionHeadTransform(layer_config(config))
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return project(self.decoder, self.transform(hidden)) + self.bias

    def _freeze(self) -> None:
        pack_projection(self.decoder, self.bias)


class Heads(nn.Module):
    def __init__(self, config: BertConfig, contrast_classes: int = 0) -> None:
        super().__init__()
        self.predictions = TokenHead(config)
        if contrast_classes:
            self.seq_relationship = nn.Linear(config.hidden_size, contrast_classes)

    def forward(self, sequence: Tensor, pooled: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        logits = self.predictions(sequence)
        return logits if pooled is None else (logits, self.seq_relationship(pooled))


class _LanguageModel(Pretrained):
    def __init__(self, config: BertConfig, contrast_classes: int = 0) -> None:
        super().__init__(config)
        self.bert = BertImgModel(config)
        self.cls = Heads(config, contrast_classes).apply(self.init_weights)
        self.tie_weights()

    def tie_weights(self) -> None:
        words: Any = self.bert.embeddings.word_embeddings.weight
        copied = getattr(self.config, "torchscript", False)
        self.cls.predictions.decoder.weight = nn.Parameter(words.detach().clone()) if copied else words


class BertImgForPreTraining(_LanguageModel):
    """The masked-token loss plus the contrastive loss.

    Args:
        config: a `BertConfig`. `num_contrast_classes` is 2 unless it says otherwise.
    """

    _may_change_shape = ("cls.seq_relationship.",)

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, getattr(config, "num_contrast_classes", 2))

    def forward(
        self,
        input_ids: Tensor,
        token_type_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        masked_lm_labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        position_ids: Tensor | None = None,
        head_mask: Tensor | None = None,
        img_feats: Tensor | None = None,
        *,
        masked_only: bool = False,
    ) -> tuple[Tensor, ...]:
        """Returns (token logits, contrast logits, ...); with both labels, between the total and token losses.

        Args:
            input_ids, token_type_ids, attention_mask, position_ids, head_mask, img_feats:
                as `BertImgModel`'s.
            masked_lm_labels: (batch, tokens + regions), with -1 where nothing is predicted.
            next_sentence_label: (batch), the contrastive class.
            masked_only: the losses are the same, padding is skipped, and the token logits are (labelled
                positions, vocabulary), in row-major order.
        """
        labels, rows = masked_lm_labels, {}
        shape = len(input_ids), input_ids.shape[-1] + (0 if img_feats is None else img_feats.shape[-2])
        if (masked_only and labels is None) or (labels is not None and labels.shape != shape):
            raise ValueError(f"masked_lm_labels must have shape {shape}, for the text and the regions")
        if masked_only and labels is not None:
            rows["_rows"] = labels != IGNORED
        sequence, pooled, *extras = self.bert(
            input_ids, token_type_ids, attention_mask, position_ids, head_mask, img_feats, **rows
        )
        tokens, contrast = self.cls(sequence, pooled)
        if labels is None or next_sentence_label is None:
            return tokens, contrast, *extras
        loss = token_loss(tokens, picked(labels, rows["_rows"], len(tokens)) if masked_only else labels)
        contrast_loss = F.cross_entropy(
            widened(contrast), next_sentence_label.flatten(), ignore_index=IGNORED
        )
        return loss + contrast_loss, tokens, contrast, *extras, loss


class BertForImageCaptioning(Generation, _LanguageModel):
    """Writes captions.

    Args:
        config: a `BertConfig`. `tie_weights`, `freeze_embedding`, `label_smoothing`, `drop_worst_ratio` and
            `drop_worst_after` shape its training.
    """

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.loss = CaptionLoss(config)

    def tie_weights(self) -> None:
        if getattr(self.config, "tie_weights", False):
            super().tie_weights()
        self.bert.embeddings.word_embeddings.requires_grad_(
            not getattr(self.config, "freeze_embedding", False)
        )

    def forward(self, *args: Any, is_decode: bool = False, **kwargs: Any) -> tuple[Tensor, ...]:
        """`encode_forward` or `generate`.

        Args:
            is_decode: whether it is `generate`.
            args, kwargs: that method's.
        """
        return self.generate(*args, **kwargs) if is_decode else self.encode_forward(*args, **kwargs)

    def encode_forward(
        self,
        input_ids: Tensor,
        img_feats: Tensor | None,
        attention_mask: Tensor,
        masked_pos: Tensor,
        masked_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        head_mask: Tensor | None = None,
        is_training: bool = True,
        encoder_history_states: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns (loss, logits at `masked_pos`, ...), or without `is_training` (the text's logits, ...).

        Args:
            input_ids, img_feats, attention_mask, token_type_ids, position_ids: as `BertImgModel`'s.
            head_mask, encoder_history_states: likewise.
            masked_pos: (batch, tokens), 1 where a token is predicted.
            masked_ids: the true tokens at those places, padded with zeros.
            is_training: whether to compute the loss.
        """
        inputs = input_ids, token_type_ids, attention_mask, position_ids, head_mask, img_feats
        if not is_training:
            sequence, _, *extras = self.bert(*inputs, encoder_history_states)
            return self.cls(sequence[:, : input_ids.shape[1]]), *extras

        if masked_ids is None or masked_pos.shape != input_ids.shape:
            raise ValueError("is_training needs masked_ids, and a masked_pos of the shape of input_ids")
        rows = F.pad(masked_pos == 1, (0, 0 if img_feats is None else img_feats.shape[1]))
        marked, _, *extras = self.bert(*inputs, encoder_history_states, _rows=rows)
        logits = self.cls(marked)
        return caption_loss(self.loss, logits, masked_ids), logits, *extras
