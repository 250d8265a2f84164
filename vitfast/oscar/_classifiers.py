"""The three classes that read only the class token. They skip padding, and the last layer's other rows."""

from typing import Any

from torch import Tensor, nn

from vitfast.oscar._config import BertConfig, required
from vitfast.oscar._encoder import BertImgModel
from vitfast.oscar._losses import classification_loss
from vitfast.oscar._pretrained import Pretrained


class _Classifier(Pretrained):
    def __init__(self, config: BertConfig, choices: int, outputs: int, inner_norm: bool = False) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.loss_type = getattr(config, "loss_type", None)
        self.bert = BertImgModel(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = _head(config, choices * config.hidden_size, outputs, inner_norm)
        self.classifier.apply(self.init_weights)

    def forward(
        self,
        input_ids: Tensor,
        token_type_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        head_mask: Tensor | None = None,
        img_feats: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns the loss if there are labels, the logits, and what the config adds.

        Args:
            input_ids, token_type_ids, attention_mask, position_ids, head_mask, img_feats: as for
                `BertImgModel`. The multiple-choice classes take a dimension of choices after the batch.
            labels: the classes, or a score for each class under the "bce" and "kl" losses.
        """
        inputs = self._sequences(
            input_ids=input_ids,
            token_type_ids=token_type_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            img_feats=img_feats,
        )
        _, pooled, *extras = self.bert(inputs.pop("input_ids"), **inputs, head_mask=head_mask, _rows="first")
        logits = self.classifier(self._features(self.dropout(pooled)))
        if labels is None:
            return logits, *extras
        return classification_loss(logits, labels, self._loss_kind()), logits, *extras

    def _sequences(self, **inputs: Any) -> dict[str, Any]:
        return inputs

    def _features(self, pooled: Tensor) -> Tensor:
        return pooled

    def _loss_kind(self) -> str:
        return self.loss_type or required(self.config, "loss_type", "bce, kl or xe")


class ImageBertForSequenceClassification(_Classifier):
    """For VQA, GQA and retrieval.

    Args:
        config: a `BertConfig`. `num_labels`, `classifier` and `loss_type` describe the head.
    """

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, 1, config.num_labels)

    def _loss_kind(self) -> str:
        if self.num_labels == 1:
            return "mse"
        return kind if (kind := super()._loss_kind()) in ("bce", "kl") else "xe"


class _MultipleChoice(_Classifier):
    def _sequences(self, **inputs: Any) -> dict[str, Any]:
        if len(shape := tuple(inputs["input_ids"].shape)) != 3:
            raise ValueError(f"input_ids must have shape (batch, choices, tokens), not {shape}")
        return {name: None if value is None else value.flatten(0, 1) for name, value in inputs.items()}

    def _loss_kind(self) -> str:
        return "bce" if super()._loss_kind() == "bce" else "xe"


class ImageBertForMultipleChoice(_MultipleChoice):
    """For NLVR2. Inputs are (batch, choices, ...), and the choices are classified together.

    Args:
        config: a `BertConfig`. `num_choice`, `num_labels`, `classifier` and `loss_type` describe the head.
    """

    def __init__(self, config: BertConfig) -> None:
        choices = required(config, "num_choice", "the sequences of one example")
        super().__init__(config, choices, config.num_labels, getattr(config, "use_img_layernorm", False))

    def _sequences(self, **inputs: Any) -> dict[str, Any]:
        sequences = super()._sequences(**inputs)
        if (choices := inputs["input_ids"].shape[1]) != self.config.num_choice:
            raise ValueError(f"input_ids has {choices} choices, but num_choice is {self.config.num_choice}")
        return sequences

    def _features(self, pooled: Tensor) -> Tensor:
        return pooled.reshape(-1, self.config.num_choice * pooled.shape[1])


class OscarForMultipleChoice(_MultipleChoice):
    """Inputs are (batch, choices, ...), and each choice is classified alone: logits have a row for each.

    Args:
        config: a `BertConfig`. `classifier` and `loss_type` describe the head.
    """

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, 1, 2 if hasattr(config, "classifier") else config.num_labels)


def _head(config: BertConfig, inputs: int, outputs: int, inner_norm: bool) -> nn.Module:
    kind = getattr(config, "classifier", "linear")
    if kind == "linear":
        return nn.Linear(inputs, outputs)
    if kind != "mlp":
        raise ValueError(f"config.classifier must be 'linear' or 'mlp', not {kind!r}")
    width = config.hidden_size * getattr(config, "cls_hidden_scale", 2)
    norm = [nn.LayerNorm(width, config.layer_norm_eps)] if inner_norm else []
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), *norm, nn.Linear(width, outputs))
