"""What the commands of all model families share: data that is trained on, predicted and scored."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn
from torch.utils.data import default_collate

from vitfast.io import MODEL_FILES, result_file
from vitfast.training._recipe import Recipe
from vitfast.training._run import Run
from vitfast.training._task import Task

Batch = dict[str, Tensor]


class Predictor(Protocol):
    """A model with all that is saved beside it, such as its tokenizer."""

    @property
    def model(self) -> nn.Module: ...
    def save(self, folder: Path) -> None: ...
    def recipe(self) -> Recipe: ...


AnyPredictor = TypeVar("AnyPredictor", bound=Predictor)
Prediction = TypeVar("Prediction")


class Split(Generic[AnyPredictor, Prediction]):
    """The examples of one file or folder. Their kind decides how they are batched, predicted and scored."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> object:
        raise NotImplementedError

    def collate(self, examples: list[Any]) -> Batch:
        return default_collate(examples)

    def recipe(self) -> Recipe:
        raise NotImplementedError

    def predict(self, predictor: AnyPredictor, run: Run, batch_size: int | None) -> list[Prediction]:
        """All ranks share the work, and each gets the whole result. `batch_size` is that of one rank."""
        raise NotImplementedError

    def score(self, predictions: list[Prediction]) -> dict[str, float]:
        raise NotImplementedError


class HeldOut(NamedTuple):
    split: Split
    name: str = ""  # goes before its metrics' names
    batch_size: int | None = None  # of one rank; by default that of a training pass


def evaluate(predictor: Predictor, held_out: Sequence[HeldOut], run: Run) -> dict[str, float]:
    """Rank 0 scores for all ranks, since a scorer of captions starts Java."""
    metrics: dict[str, float] = {}
    for split, name, batch_size in held_out:
        predictions = split.predict(predictor, run, batch_size)
        (scores,) = run.gather([split.score(predictions)] if run.rank == 0 else [])
        metrics |= {f"{name}/{metric}" if name else metric: value for metric, value in scores.items()}
    return metrics


@contextmanager
def predictions_file(
    run: Run, path: str | Path, checkpoint: str, *inputs: str | os.PathLike[str] | None
) -> Iterator[Path | None]:
    """Where rank 0 writes; None on the other ranks. It may be no input, and no file of the model."""
    if run.rank > 0:
        yield None
        return
    own = (file for pattern in MODEL_FILES for file in Path(checkpoint).glob(pattern))
    with result_file(path, *inputs, *own) as whole:
        yield whole


class FineTuning(Task):
    """Trains a model that returns its loss first.

    Args:
        options: the command's own that shaped the task, and so may not change when it is resumed.
    """

    def __init__(
        self, predictor: Predictor, data: Split, held_out: Sequence[HeldOut], options: Recipe
    ) -> None:
        super().__init__(predictor.model, data)
        self.predictor, self.held_out, self.options = predictor, held_out, options

    def collate(self, examples: list[Any]) -> Batch:
        return self.data.collate(examples)

    def losses(self, batch: Any) -> Mapping[str, Tensor]:
        return {"loss": self.model(**batch)[0]}

    def evaluate(self, run: Run) -> Mapping[str, float]:
        return evaluate(self.predictor, self.held_out, run)

    def save(self, folder: Path) -> None:
        self.predictor.save(folder)

    def recipe(self) -> Recipe:
        return self.options | self.data.recipe() | self.predictor.recipe()
