"""A model as the commands see it, and the task that trains one."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from vitfast.io import write_json
from vitfast.labelling._loading import HALVES, Normalisation, image_processor
from vitfast.labelling._metrics import classification_metrics, regression_metrics
from vitfast.labelling._pictures import Pictures
from vitfast.training import Run, Task, config_recipe, fingerprint

IMAGE_HEAD, TEXT_HEAD = "image", "text"
RECORD_FILE, RECORD_VERSION = "fine-tuning.json", 1


class HeldOut(NamedTuple):
    name: str  # goes before its metrics' names, unless it is empty
    head: str
    data: Any
    batch_size: int | None = None  # of a training step, over all ranks

    def map(self, function: Callable[[Any], list[Any]], run: Run) -> list[Any]:
        size = self.batch_size and math.ceil(self.batch_size / run.ranks / run.settings.accumulate)
        return run.map(function, self.data, self.data.collate, size)


class Labeller:
    """It reads text if it has a tokenizer, and pictures if its config has an `image_size`."""

    def __init__(self, model: Any, tokenizer: Any = None, normalisation: Normalisation = HALVES) -> None:
        self.model, self.tokenizer, self.normalisation = model, tokenizer, normalisation
        self.reads_pictures = hasattr(model.config, "image_size")
        self.record: dict[str, Any] = {}  # how each head was fine-tuned, the latest last

    def classes(self, head: str) -> list[str] | None:
        raise NotImplementedError

    def add_head(self, head: str, classes: Sequence[str]) -> None:
        raise NotImplementedError

    def __call__(self, batch: Mapping[str, Any], head: str) -> Any:
        """Has `logits` and, given labels, `loss`."""
        raise NotImplementedError

    def predict(self, held_out: HeldOut, run: Run) -> list[Any]:
        """Each example's class index, or its score."""

        def of_batch(batch: dict[str, Any]) -> list[Any]:
            logits = self(batch | {"labels": None}, held_out.head).logits
            return (logits[:, 0] if logits.shape[1] == 1 else logits.argmax(dim=1)).tolist()

        return held_out.map(of_batch, run)

    def score(self, held_out: HeldOut, run: Run) -> dict[str, float]:
        data, predicted = held_out.data, self.predict(held_out, run)
        if len(data.classes) == 1:
            return regression_metrics(predicted, data.labels)
        metrics = classification_metrics(predicted, data.labels, len(data.classes))
        return {"accuracy": metrics["accuracy"]} if isinstance(data, Pictures) else metrics

    def evaluate(self, sets: Sequence[HeldOut], run: Run) -> dict[str, float]:
        return {
            f"{held_out.name}/{name}" if held_out.name else name: value
            for held_out in sets
            for name, value in self.score(held_out, run).items()
        }

    def recipe(self) -> dict[str, Any]:
        """What the model brings to a run, besides the weights that a checkpoint replaces."""
        return config_recipe(self.model.config) | {
            "the vocabulary": fingerprint(self.tokenizer and self.tokenizer.get_vocab()),
            "the pictures' normalisation": [np.resize(values, 3).tolist() for values in self.normalisation],
        }

    def save(self, folder: Path) -> None:
        processor = image_processor(self.model.config, self.normalisation) if self.reads_pictures else None
        for part in (self.model, self.tokenizer, processor):
            if part is not None:
                part.save_pretrained(folder)
        write_json(folder / RECORD_FILE, {"version": RECORD_VERSION, "heads": self.record})


class OneHead(Labeller):
    """A classifier of transformers' kind."""

    def classes(self, head: str) -> list[str]:
        config = self.model.config
        return [config.id2label[index] for index in range(config.num_labels)]

    def add_head(self, head: str, classes: Sequence[str]) -> None:
        model, config = self.model, self.model.config
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: index for index, name in enumerate(classes)}
        config.problem_type = "regression" if len(classes) == 1 else "single_label_classification"
        model.num_labels, model.classifier = len(classes), nn.Linear(config.hidden_size, len(classes))
        model._init_weights(model.classifier)

    def __call__(self, batch: Mapping[str, Any], head: str) -> Any:
        return self.model(**batch)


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
        return {"loss": self.labeller(batch, self.head).loss}

    def evaluate(self, run: Run) -> Mapping[str, float]:
        return self.labeller.evaluate(self.held_out, run)

    def save(self, folder: Path) -> None:
        self.labeller.save(folder)

    def recipe(self) -> dict[str, Any]:
        found = {"the classes": getattr(self.data, "classes", None), "the data": self.data.fingerprint()}
        return self.options | found | self.labeller.recipe()
