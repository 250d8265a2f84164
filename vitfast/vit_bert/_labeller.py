"""ViT-BERT as the commands see it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from vitfast.io import check_finite
from vitfast.labelling import Batch, HeldOut, Labeller
from vitfast.training import Run
from vitfast.vit_bert._distillation import UNLABELLED
from vitfast.vit_bert._model import MASKED_TOKENS, ViTBert
from vitfast.vit_bert._text import MaskedText

NEXT_SENTENCE = "next_sentence"


class NamedHeads(Labeller):
    def classes_in(self, config: PreTrainedConfig, head: str) -> list[str] | None:
        return config.heads.get(head)

    def add_head(self, head: str, classes: Sequence[str]) -> None:
        self.model.add_head(head, classes)

    def name_classes(self, head: str, classes: Sequence[str]) -> None:
        self.model.config.heads = {**self.model.config.heads, head: list(classes)}

    def output_layers(self, head: str) -> Sequence[nn.Module]:
        return [layer for layer in self.model.heads[head].modules() if isinstance(layer, nn.Linear)][-1:]

    def logits(self, inputs: Batch, head: str) -> Tensor:
        return self.model(**inputs, head=head, head_only=True).logits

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
            guesses = check_finite(model.heads[NEXT_SENTENCE](output.class_token), NEXT_SENTENCE).argmax(
                dim=1
            )
            means.append((guesses == batch["next_sentence_label"]).float().mean())
        return [[len(labels), *map(float, means)]]

    table = np.array(held_out.map(score, run))
    check_finite(torch.from_numpy(table), "the held-out text")
    means = np.average(table[:, 1:], axis=0, weights=table[:, 0]).tolist()
    return dict(zip(("loss", "accuracy", "next_sentence_accuracy"), means, strict=False))
