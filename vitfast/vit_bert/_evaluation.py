"""Scoring a model on held-out data."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vitfast.training import Run
from vitfast.vit_bert._distillation import UNLABELLED
from vitfast.vit_bert._images import ImageFolder
from vitfast.vit_bert._metrics import classification_metrics, regression_metrics
from vitfast.vit_bert._model import MASKED_TOKENS, ViTBert
from vitfast.vit_bert._text import MaskedText

NEXT_SENTENCE = "next_sentence"


class HeldOut(NamedTuple):
    name: str  # goes before its metrics' names, unless it is empty
    head: str
    data: Any
    batch_size: int | None = None  # of a training step, over all ranks

    def map(self, function: Callable[[Any], list[Any]], run: Run) -> list[Any]:
        size = self.batch_size and math.ceil(self.batch_size / run.ranks / run.settings.accumulate)
        return run.map(function, self.data, self.data.collate, size)


def evaluate(model: ViTBert, sets: list[HeldOut], run: Run) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for held_out in sets:
        score = _masked_text if isinstance(held_out.data, MaskedText) else _labelled
        prefix = f"{held_out.name}/" if held_out.name else ""
        metrics |= {prefix + name: value for name, value in score(model, held_out, run).items()}
    return metrics


def text_inputs(batch: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name != "next_sentence_label"}


def _labelled(model: ViTBert, held_out: HeldOut, run: Run) -> dict[str, float]:
    data, outputs = held_out.data, len(model.config.heads[held_out.head])

    def predict(batch: dict[str, Any]) -> list[Any]:
        logits = model(**batch | {"labels": None}, head=held_out.head, head_only=True).logits
        return (logits[:, 0] if outputs == 1 else logits.argmax(dim=1)).tolist()

    predicted = held_out.map(predict, run)
    if outputs == 1:
        return regression_metrics(predicted, data.labels)
    metrics = classification_metrics(predicted, data.labels, outputs)
    return {"accuracy": metrics["accuracy"]} if isinstance(data, ImageFolder) else metrics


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
