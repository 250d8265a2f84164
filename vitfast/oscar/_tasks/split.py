"""What the commands know of a task: a file of it is a `Split`, which trains, predicts and is scored."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from torch import Tensor
from torch.utils.data import default_collate

from vitfast.io import COUNT, SHARE, Range, check_fields, check_limits, check_memory
from vitfast.oscar._config import BertConfig
from vitfast.oscar._data.images import Images, feature_files, label_files
from vitfast.oscar._decoding.generate import BEAMS, LENGTH_PENALTY
from vitfast.oscar._encoder import check_width
from vitfast.oscar._inputs import Inputs
from vitfast.oscar._optim import AdamW
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._setup import Setup
from vitfast.training import Run, Settings, Task, fingerprint

Purpose = Literal["train", "evaluate", "predict"]

# Checked before training, which decodes only at its end.
DECODING_LIMITS = {
    "num_beams": BEAMS,
    "length_penalty": LENGTH_PENALTY,
    "repetition_penalty": Range(1e-6, 1e6),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The choices of the command line that concern data and decoding. `--help` describes each."""

    features: Sequence[Path] = ()
    labels: Sequence[Path] = ()
    valid_features: Sequence[Path] = ()
    valid_labels: Sequence[Path] = ()
    answers: Path | None = None
    data_dir: Path | None = None
    extra_dataset_file: Path | None = None
    extra_loss_weight: Annotated[float, SHARE] = 0.5
    extra_textb_sample_mode: Annotated[int, Range(0, 2)] = 1
    image_info: Path | None = None
    image_keys: Path | None = None
    candidates: Path | None = None
    captions_per_image: Annotated[int, COUNT] = 5
    constrained: bool = False
    decoding: Mapping[str, Any] = field(default_factory=dict)
    metrics: Sequence[str] = ()
    scst: bool = False
    samples: Annotated[int, BEAMS] = 5
    baseline: str = "greedy"
    cider_words: Path | None = None
    held_out: bool = False  # scored during training

    def __post_init__(self) -> None:
        check_fields(self)
        check_limits(self.decoding, DECODING_LIMITS)

    def for_held_out(self) -> "Options":
        """With features of its own, held-out data never takes the training images' labels."""
        labels = self.valid_labels or (() if self.valid_features else self.labels)
        return dataclasses.replace(
            self, features=self.valid_features or self.features, labels=labels, held_out=True
        )


class Split:
    """Indexing gives an example: with its labels in training, and otherwise what `predict` reads."""

    images: Any  # an `Images` or a `Corpus`

    def __init__(self, path: Path, purpose: Purpose, setup: Setup, inputs: Inputs, options: Options) -> None:
        self.path, self.purpose, self.setup, self.inputs, self.options = path, purpose, setup, inputs, options
        self.read()

    def read(self) -> None:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def open_images(self, tags: bool, names: Sequence[str] = ()) -> Images:
        """Those of `--features` and `--labels`. `names` are the usual ones of feature files."""
        if not (tags or self.setup.layout.max_img_seq_length):
            return Images(())
        features = feature_files(self.options.features, self.path, names)
        return Images(features, label_files(self.options.labels, features) if tags else ())

    def prepare(self, config: BertConfig, batch_size: int) -> None:
        """Check that the data fits the model, and a batch of it the machine."""
        layout, width = self.setup.layout, config.img_feature_dim
        if self.images.feature_paths:
            check_width((first := self.images.first_width())[0], width, first[1])
        self.images.width, regions = width, layout.max_img_seq_length
        square = layout.max_seq_a_length or layout.att_mask_type != "CLR"
        each = 4 * regions * width + (layout.max_seq_length + regions) ** (2 if square else 1)
        count = batch_size if self.purpose == "train" else min(batch_size, len(self))
        check_memory(f"a batch of {count:,}", 2 * count * each, "--batch-size or --max-img-seq-length")

    def files(self) -> list[Path]:
        """Those that its examples come from."""
        return [self.path]

    def recipe(self) -> dict[str, Any]:
        images = fingerprint(*self.images.paths)
        return {"the training data": fingerprint(*self.files()), "the features or their labels": images}

    @staticmethod
    def collate(examples: list[Any]) -> Any:
        return default_collate(examples)

    def predict(self, pipeline: Pipeline, run: Run, batch_size: int) -> list[Any]:
        raise NotImplementedError

    def score(self, predictions: list[Any]) -> dict[str, float]:
        raise NotImplementedError

    def write(self, predictions: list[Any], path: Path) -> None:
        raise NotImplementedError


def write_predictions(path: Path, value: object) -> None:
    with path.open("w") as file:
        json.dump(value, file)


class HeldOut(NamedTuple):
    split: Split
    batch_size: int  # of each rank

    def score(self, pipeline: Pipeline, run: Run) -> dict[str, float]:
        """Rank 0 scores for all ranks."""
        predictions = self.split.predict(pipeline, run, self.batch_size)
        return run.gather([self.split.score(predictions)] if run.rank == 0 else [])[0]


class Training(Task):
    """Any task whose model returns its loss first. `start` is a fingerprint of the weights it began with."""

    model: Any

    def __init__(self, pipeline: Pipeline, data: Split, held_out: HeldOut | None, start: str | None) -> None:
        super().__init__(pipeline.model, data)
        self.pipeline, self.held_out, self._start = pipeline, held_out, start

    def collate(self, examples: list[Any]) -> Any:
        return self.data.collate(examples)

    def losses(self, batch: Any) -> Mapping[str, Tensor]:
        return {"loss": self.model(**batch)[0]}

    def evaluate(self, run: Run) -> Mapping[str, float]:
        return {} if self.held_out is None else self.held_out.score(self.pipeline, run)

    def optimizer(self, settings: Settings) -> AdamW:
        params = [param for param in self.model.parameters() if param.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [param for param in params if param.dim() > 1], "weight_decay": settings.weight_decay},
            {"params": [param for param in params if param.dim() <= 1]},
        ]
        return AdamW(groups, settings.lr, eps=1e-8)

    def save(self, folder: Path) -> None:
        self.pipeline.save(folder)

    def recipe(self) -> dict[str, Any]:
        setup, tokenizer = self.pipeline.setup, self.pipeline.tokenizer
        return {
            "task": setup.task,
            "objective": type(self).__name__,
            **dataclasses.asdict(setup.layout),
            **self.model.config.to_dict(),
            **self.data.recipe(),
            **({"--model": self._start} if self._start else {}),
            "the vocabulary": fingerprint(tokenizer.ids_to_tokens, tokenizer.do_lower_case),
            "the answer set": fingerprint(list((setup.answers or {}).items())),
        }
