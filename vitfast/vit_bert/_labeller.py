"""ViT-BERT as the commands see it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from vitfast.labelling import HeldOut, Labeller
from vitfast.training import Run
from vitfast.vit_bert._distillation import UNLABELLED
from vitfast.vit_bert._model import MASKED_TOKENS, ViTBert
from vitfast.vit_bert._text import MaskedText

NEXT_SENTENCE = "next_sentence"


class NamedHeads(Labeller):
    def classes(self, head: str) -> list[str] | None:
        return self.model.config.heads.get(head)

    def add_head(self, head: str, classes: Sequence[str]) -> None:
        self.model.add_head(head, classes)

    def __call__(self, batch: Mapping[str, Any], head: str) -> Any:
        return self.model(**batch, head=head, head_only=True)

    def score(self, held_out: HeldOut, run: Run) -> dict[str, float]:
        if isinstance(held_out.data, MaskedText):
            return _masked_text(self.model, held_out, run)
        return super().score(held_out, run)


def text_inputs(batch: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name != "next_sentence_label"}


def _masked_text(model: ViTBert, held_out: HeldOut, run: Run) -> dict[str, float]:
    data = held_out.data

    def score(batch: dict[str, Tensor]) -> list[list[float]]:
        output, labels = model(**text_inputs(batch), head=MASKED_TOKENS, head_only=True), batch["labels"]
        means = [output.loss, (output.logits.argmax(dim=1) == labels[labels != UNLABELLED]).float().mean()]
        if data.next_sentence:
            guesses = model.heads[NEXT_SENTENCE](output.class_token).argmax(dim=1)
            means.append((guesses == batch["next_sentence_label"]).float().mean())
        return [[len(labels), *map(float, means)]]

    table = np.array(held_out.map(score, run))
    means = np.average(table[:, 1:], axis=0, weights=table[:, 0]).tolist()
    return dict(zip(("loss", "accuracy", "next_sentence_accuracy"), means, strict=False))
