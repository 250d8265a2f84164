"""What the commands know of a task: a file of it is a `Split`, which trains, predicts and is scored."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import default_collate

from vitfast.oscar._encoder import check_width
from vitfast.oscar._inputs import Example, Inputs
from vitfast.oscar._optim import AdamW
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._setup import Setup
from vitfast.training import Run, Settings, Task

Purpose = Literal["train", "evaluate", "predict"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The choices of the command line that concern data and decoding. docs/oscar.md describes each."""

    features: Sequence[Path] = ()
    labels: Sequence[Path] = ()
    answers: Path | None = None
    data_dir: Path | None = None
    texta_false_prob: float = 0.25
    image_keys: Path | None = None
    candidates: Path | None = None
    captions_per_image: int = 5
    constrained: bool = False
    decoding: Mapping[str, Any] = field(default_factory=dict)
    metrics: Sequence[str] = ()
    scst: bool = False
    samples: int = 5
    baseline: str = "greedy"
    cider_words: Path | None = None


class Split:
    """Indexing gives an example: with its labels in training, and otherwise what `predict` reads."""

    images: Any  # with `first_width()` and `width`

    def __init__(self, path: Path, purpose: Purpose, setup: Setup, inputs: Inputs, options: Options) -> None:
        self.path, self.purpose, self.setup, self.inputs, self.options = path, purpose, setup, inputs, options
        self.read()

    def read(self) -> None:
        raise NotImplementedError

    def expect_width(self, width: int) -> None:
        found, where = self.images.first_width()
        check_width(found, width, where)
        self.images.width = width

    @staticmethod
    def collate(examples: list[Any]) -> Any:
        return default_collate(examples)

    def predict(self, pipeline: Pipeline, run: Run, batch_size: int) -> list[Any]:
        raise NotImplementedError

    def score(self, predictions: list[Any]) -> dict[str, float]:
        raise NotImplementedError

    def write(self, predictions: list[Any], path: Path) -> None:
        raise NotImplementedError


def write_predictions(path: Path, value: Any) -> None:
    with path.open("w") as file:
        json.dump(value, file)


class Training(Task):
    """Any task whose model returns its loss first."""

    model: Any

    def __init__(
        self, pipeline: Pipeline, data: Split, evaluate: Callable[[Run], Mapping[str, float]] | None
    ) -> None:
        super().__init__(pipeline.model, data)
        self.pipeline, self._evaluate = pipeline, evaluate

    def collate(self, examples: list[Any]) -> Any:
        return self.data.collate(examples)

    def losses(self, batch: Example) -> Mapping[str, Tensor]:
        return {"loss": self.model(**batch)[0]}

    def evaluate(self, run: Run) -> Mapping[str, float]:
        return {} if self._evaluate is None else self._evaluate(run)

    def optimizer(self, settings: Settings) -> AdamW:
        params = [param for param in self.model.parameters() if param.requires_grad]
        groups = [
            {"params": [param for param in params if param.dim() > 1], "weight_decay": settings.weight_decay},
            {"params": [param for param in params if param.dim() <= 1]},
        ]
        return AdamW(groups, settings.lr, eps=1e-8)

    def save(self, folder: Path) -> None:
        self.pipeline.save(folder)

    def recipe(self) -> dict[str, Any]:
        setup = self.pipeline.setup.to_dict()
        return {
            "task": setup["task"],
            "objective": type(self).__name__,
            **setup["layout"],
            **vars(self.model.config),
        }
