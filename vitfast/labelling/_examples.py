"""What pictures and sentences have in common, as data to learn from or to label."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.io import check_finite
from vitfast.labelling._labeller import Labeller
from vitfast.labelling._metrics import classification_metrics, regression_metrics
from vitfast.training import Batch, FineTuning, Recipe, Run, Split

_NO_PROBABILITIES = np.empty(0)


class Prediction(NamedTuple):
    answer: float  # a class's index, or a score
    probabilities: np.ndarray = _NO_PROBABILITIES  # unless they were asked for


class Examples(Split[Labeller, Prediction]):
    """For one `head`. `labels` are indices into `classes`, or scores if there is one class, or None."""

    head: str
    classes: list[str]
    labels: Any

    def fingerprint(self) -> str:
        raise NotImplementedError

    def place(self, index: int) -> str:
        """Where an example is, for a message."""
        raise NotImplementedError

    def move_classes(self, places: Sequence[int]) -> None:
        """Give each class the index that `places` has for it."""
        if len(places) > 1:
            self.classes = [name for _, name in sorted(zip(places, self.classes, strict=True))]
            self.labels = [places[label] for label in self.labels]

    def recipe(self) -> Recipe:
        return {"the classes": None if self.labels is None else self.classes, "the data": self.fingerprint()}

    def predict(
        self, labeller: Labeller, run: Run, batch_size: int | None = None, probabilities: bool = False
    ) -> list[Prediction]:
        def of_batch(batch: Batch) -> list[Prediction]:
            logits = labeller.logits(_inputs(batch), self.head).float().cpu()
            answers = (logits[:, 0] if logits.shape[1] == 1 else logits.argmax(dim=1)).double()
            answers[~logits.isfinite().all(dim=1)] = torch.nan
            shares = [logits.softmax(dim=1).numpy()] if probabilities else []
            return list(map(Prediction, answers.tolist(), *shares))

        return self.checked(run.map(of_batch, self, self.collate, batch_size))

    def checked(self, predictions: list[Prediction]) -> list[Prediction]:
        """Once they are gathered, so that all ranks refuse together."""
        for index, (answer, _) in enumerate(predictions):
            if not math.isfinite(answer):
                check_finite(torch.tensor(answer), self.place(index))
        return predictions

    def score(self, predictions: list[Prediction]) -> dict[str, float]:
        answers = [prediction.answer for prediction in predictions]
        if len(self.classes) == 1:
            return regression_metrics(answers, self.labels)
        return classification_metrics(list(map(int, answers)), self.labels, len(self.classes))


class Labelling(FineTuning):
    predictor: Labeller
    data: Examples

    def losses(self, batch: Batch) -> Mapping[str, Tensor]:
        logits, labels = self.predictor.logits(_inputs(batch), self.data.head).float(), batch["labels"]
        is_score = logits.shape[1] == 1
        return {"loss": F.mse_loss(logits[:, 0], labels) if is_score else F.cross_entropy(logits, labels)}


def _inputs(batch: Batch) -> Batch:
    return {name: values for name, values in batch.items() if name != "labels"}
