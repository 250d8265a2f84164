"""What the commands know of a task: a file of it is a `TaskFile`, and it is learnt by a `Training`."""

import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from vitfast.io import COUNT, SHARE, Range, check_fields, check_limits, check_memory
from vitfast.oscar._config import BertConfig
from vitfast.oscar._data.images import Images, feature_files, label_files
from vitfast.oscar._decoding.generate import BEAMS, LENGTH_PENALTY
from vitfast.oscar._encoder import check_width
from vitfast.oscar._inputs import Inputs
from vitfast.oscar._optim import AdamW
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._setup import Setup
from vitfast.training import FineTuning, Recipe, Settings, Split, decay_groups, files_recipe, fingerprint

Purpose = Literal["train", "evaluate", "predict"]
Prediction = TypeVar("Prediction")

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
    decoding: Mapping[str, float] = field(default_factory=dict)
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


class TaskFile(Split[Pipeline, Prediction]):
    """Indexing gives an example: with its labels in training, and otherwise what `predict` reads."""

    images: Any  # an `Images` or a `Corpus`

    def __init__(self, path: Path, purpose: Purpose, setup: Setup, inputs: Inputs, options: Options) -> None:
        self.path, self.purpose, self.setup, self.inputs, self.options = path, purpose, setup, inputs, options
        self.read()

    def read(self) -> None:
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

    def recipe(self) -> Recipe:
        images = {"the features or their labels": fingerprint(*self.images.paths)}
        return files_recipe("the training data", self.files()) | images

    def warn_if_cut(self, count: int, total: int) -> None:
        """Not for training, in which the published lengths cut some texts by design."""
        if count:
            warnings.warn(
                f"{self.path}: {count:,} of {total:,} texts are cut to fit a --max-seq-length of "
                f"{self.setup.layout.max_seq_length}",
                stacklevel=1,
            )

    def write(self, predictions: list[Prediction], path: Path) -> None:
        raise NotImplementedError


def write_predictions(path: Path, value: object) -> None:
    with path.open("w") as file:
        json.dump(value, file)


class Training(FineTuning):
    """With Oscar's optimizer. A checkpoint's recipe has the name of this class, or of its subclass."""

    predictor: Pipeline
    model: Any

    def optimizer(self, settings: Settings) -> AdamW:
        return AdamW(decay_groups(self.model), settings.lr, eps=1e-8, weight_decay=settings.weight_decay)

    def recipe(self) -> Recipe:
        return {"objective": type(self).__name__} | super().recipe()
