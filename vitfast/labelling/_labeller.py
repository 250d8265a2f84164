"""A model as the commands see it, and the task that trains one."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from vitfast.io import check_finite
from vitfast.labelling._examples import Batch
from vitfast.labelling._metrics import classification_metrics, regression_metrics
from vitfast.labelling._names import same_classes
from vitfast.labelling._pictures import Pictures
from vitfast.labelling._pixels import Pixels
from vitfast.labelling._record import Record, write_record
from vitfast.training import Run, Task, config_recipe, fingerprint

IMAGE_HEAD, TEXT_HEAD = "image", "text"


class Prediction(NamedTuple):
    answer: float  # a class's index, or a score
    probabilities: np.ndarray  # empty, unless they were asked for


class HeldOut(NamedTuple):
    name: str  # goes before its metrics' names, unless it is empty
    head: str
    data: Any
    batch_size: int | None = None  # of a training step, over all ranks

    def map(self, function: Callable[[Any], list[Any]], run: Run) -> list[Any]:
        size = self.batch_size and math.ceil(self.batch_size / run.ranks / run.settings.accumulate)
        return run.map(function, self.data, self.data.collate, size)


class Labeller:
    """It reads text if it has a tokenizer, and pictures if it has `pixels`."""

    def __init__(
        self, model: Any, tokenizer: PreTrainedTokenizerBase | None = None, pixels: Pixels | None = None
    ) -> None:
        self.model, self.tokenizer, self.pixels = model, tokenizer, pixels
        self.record: Record = {}

    def classes_in(self, config: PreTrainedConfig, head: str) -> list[str] | None:
        raise NotImplementedError

    def classes(self, head: str) -> list[str] | None:
        """None, unless the model has a trained head of this name."""
        return self.classes_in(self.model.config, head)

    def add_head(self, head: str, classes: Sequence[str]) -> None:
        raise NotImplementedError

    def name_classes(self, head: str, classes: Sequence[str]) -> None:
        raise NotImplementedError

    def output_layers(self, head: str) -> Sequence[nn.Module]:
        raise NotImplementedError

    def logits(self, inputs: Batch, head: str) -> Tensor:
        raise NotImplementedError

    def places_of(self, classes: Sequence[str], head: str) -> list[int] | None:
        """The head's index of each class, if it has been trained on just these."""
        return None if (own := self.classes(head)) is None else same_classes(classes, own)

    def prepare_head(self, head: str, classes: Sequence[str]) -> None:
        """One that has these classes keeps its weights, in their order and under their spelling."""
        if (places := self.places_of(classes, head)) is None:
            self.add_head(head, classes)
            return
        with torch.no_grad():
            for weight in (weight for layer in self.output_layers(head) for weight in layer.parameters()):
                weight.copy_(weight[places])
        self.name_classes(head, classes)

    def loss(self, batch: Batch, head: str) -> Tensor:
        logits, labels = self.logits(_inputs(batch), head).float(), batch["labels"]
        return F.mse_loss(logits[:, 0], labels) if logits.shape[1] == 1 else F.cross_entropy(logits, labels)

    def predict(self, held_out: HeldOut, run: Run, probabilities: bool = False) -> list[Prediction]:
        def of_batch(batch: Batch) -> list[Prediction]:
            logits = self.logits(_inputs(batch), held_out.head).float().cpu()
            answers = (logits[:, 0] if logits.shape[1] == 1 else logits.argmax(dim=1)).double()
            answers[~logits.isfinite().all(dim=1)] = torch.nan  # for all ranks to refuse together
            shares = logits.softmax(dim=1).numpy() if probabilities else [np.empty(0)] * len(logits)
            return list(map(Prediction, answers.tolist(), shares))

        found = held_out.map(of_batch, run)
        for index, (answer, _) in enumerate(found):
            if math.isnan(answer):
                check_finite(torch.tensor(answer), held_out.data.place(index))
        return found

    def score(self, held_out: HeldOut, run: Run) -> dict[str, float]:
        data, predicted = held_out.data, [found.answer for found in self.predict(held_out, run)]
        if len(data.classes) == 1:
            return regression_metrics(predicted, data.labels)
        metrics = classification_metrics(list(map(int, predicted)), data.labels, len(data.classes))
        return {"accuracy": metrics["accuracy"]} if isinstance(data, Pictures) else metrics

    def evaluate(self, sets: Sequence[HeldOut], run: Run) -> dict[str, float]:
        return {
            f"{held_out.name}/{name}" if held_out.name else name: value
            for held_out in sets
            for name, value in self.score(held_out, run).items()
        }

    def recipe(self) -> dict[str, Any]:
        """What the model brings to a run, besides the weights and the image processor, which it keeps."""
        vocabulary = fingerprint(self.tokenizer and self.tokenizer.get_vocab())
        return config_recipe(self.model.config) | {"the vocabulary": vocabulary}

    def save(self, folder: Path) -> None:
        for part in (self.model, self.tokenizer, self.pixels.processor if self.pixels else None):
            if part is not None:
                part.save_pretrained(folder)
        write_record(folder, self.record)


def _inputs(batch: Batch) -> Batch:
    return {name: values for name, values in batch.items() if name != "labels"}


class Labelling(Task):
    """`options` are those that shaped the task, and so may not change when it is resumed."""

    def __init__(
        self, labeller: Labeller, head: str, data: Any, held_out: list[HeldOut], options: dict[str, Any]
    ) -> None:
        super().__init__(labeller.model, data)
        self.labeller, self.head, self.held_out, self.options = labeller, head, held_out, options

    def collate(self, examples: list[Any]) -> Any:
        return self.data.collate(examples)

    def losses(self, batch: Any) -> Mapping[str, Tensor]:
        return {"loss": self.labeller.loss(batch, self.head)}

    def evaluate(self, run: Run) -> Mapping[str, float]:
        return self.labeller.evaluate(self.held_out, run)

    def save(self, folder: Path) -> None:
        self.labeller.save(folder)

    def recipe(self) -> dict[str, Any]:
        found = {"the classes": getattr(self.data, "classes", None), "the data": self.data.fingerprint()}
        return self.options | found | self.labeller.recipe()
