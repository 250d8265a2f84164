"""The detector as a task of the training loop."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from vitfast._old_files import DETECTOR_DEFAULTS
from vitfast.io import check_memory
from vitfast.training import Run, Sample, Settings, Task
from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._coco import open_annotated
from vitfast.vinvl._corpus import Augmented, Example
from vitfast.vinvl._evaluation import Evaluation
from vitfast.vinvl._inputs import prepare
from vitfast.vinvl._losses import term_counts, training_losses
from vitfast.vinvl._model import AttrRCNN
from vitfast.vinvl._regions import Regions
from vitfast.vinvl._resnet import stage_width
from vitfast.vinvl._solver import Solver

_SHOWN_PICTURES, _SHOWN_BOXES, _SHOWN_SIDE = 4, 10, 800


class Group(NamedTuple):
    """Examples of one size."""

    images: Sequence[Tensor]
    targets: Sequence[BoxList]
    seeds: Sequence[int]


class Detection(Task):
    """Only pictures of one size go through the model together, and each draws its own sample of boxes. So no
    padding and no random number depends on how a step is split.

    Args:
        start: a fingerprint of the weights that the run began with, if that is known.
        edition: of the defaults that it began with.
    """

    model: AttrRCNN
    data: Augmented
    evaluation: Evaluation | None = None

    def __init__(
        self,
        model: AttrRCNN,
        data: Augmented,
        solver: Solver,
        start: str | None,
        edition: int,
    ) -> None:
        super().__init__(model, data)
        self.solver, self.start, self.edition = solver, start, edition

    def batches(self, run: Run) -> Iterator[list[Group]]:
        cfg, count = self.model.cfg, run.settings.batch_size // run.ranks // run.settings.accumulate
        side = min(max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN)
        copies = max(2, stage_width(cfg, 1) // 16 if run.device.type == "cpu" else 0)  # in the first stage
        check_memory(f"a batch of {count:,} pictures", copies * count * 12 * side**2, "--batch-size")
        cfg["SOLVER"] = self.solver.as_used(run)
        if run.rank == 0 and (late := [x for x in self.solver.steps or () if x >= run.steps]):
            warnings.warn(f"SOLVER.STEPS has {late[0]:,.0f}, but the run ends at {run.steps:,}", stacklevel=1)
        return super().batches(run)

    def collate(self, examples: list[Example]) -> list[Group]:
        by_size = defaultdict(list)
        for example in examples:
            by_size[example.pixels.shape].append(example)
        return [Group(*zip(*group, strict=True)) for group in by_size.values()]

    def losses(self, batch: list[Group]) -> Mapping[str, Tensor]:
        groups = [training_losses(self.model, *group) for group in batch]
        return {name: torch.cat([group[name] for group in groups]) for name in groups[0]}

    def counts(self, batch: list[Group]) -> Mapping[str, int]:
        return sum((Counter(term_counts(self.model, *group)) for group in batch), Counter[str]())

    def evaluate(self, run: Run) -> Mapping[str, float]:
        return {} if self.evaluation is None else self.evaluation(self.model, run)

    def samples(self, run: Run) -> Mapping[str, Sample]:
        if self.evaluation is None:
            corpus = self.data.corpus
            records = (corpus[i * len(corpus) // _SHOWN_PICTURES] for i in range(_SHOWN_PICTURES))
            sources = [(corpus.picture(record), record["size"]) for record in records]
        else:
            sources = [(photo.path, photo.size) for photo in self.evaluation.photos[:_SHOWN_PICTURES]]
        pictures = (open_annotated(path, size, self.data.white) for path, size in sources)
        return {f"boxes/{index}": self._with_boxes(picture) for index, picture in enumerate(pictures)}

    def optimizer(self, settings: Settings) -> torch.optim.Optimizer:
        solver, params = self.solver, [param for param in self.model.parameters() if param.requires_grad]
        biases = {"lr": settings.lr * solver.bias_lr_factor, "weight_decay": solver.weight_decay_bias}
        groups: list[dict[str, Any]] = [
            {"params": [param for param in params if param.dim() > 1]},
            {"params": [param for param in params if param.dim() == 1], **biases},
        ]
        if solver.optimizer == "adamw":
            return torch.optim.AdamW(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)
        return torch.optim.SGD(groups, settings.lr, solver.momentum, weight_decay=settings.weight_decay)

    def schedule(self, run: Run) -> float:
        solver, first = self.solver, self.solver.warmup_factor
        dropped = solver.gamma ** sum(run.step >= drop for drop in solver.drops(run.steps))
        if run.step >= run.warmup_steps:
            return dropped if solver.lr_policy == "multistep" else super().schedule(run)
        if first is None:
            return super().schedule(run)
        risen = run.step / run.warmup_steps if solver.warmup_method == "linear" else 0
        return dropped * (first + (1 - first) * risen)

    def recipe(self) -> dict[str, Any]:
        return {
            DETECTOR_DEFAULTS: self.edition,
            "--optimizer": self.solver.optimizer,
            "--data": self.data.corpus.fingerprint(),
            "--white": self.data.white,
            **({"--backbone or --detector": self.start} if self.start else {}),
            "SOLVER": self.solver.recipe(),
            **self.model.cfg.MODEL,
            **self.model.cfg.INPUT,
        }

    def _with_boxes(self, picture: Image.Image) -> Image.Image:
        model, names = self.model, self.model.label_map
        assert names is not None
        (found,) = model(prepare(model.cfg, picture))
        picture.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
        best = found.get_field("scores").argsort(descending=True)[:_SHOWN_BOXES]
        boxes, scores = found.resize(picture.size).bbox[best].cpu(), found.get_field("scores")[best].cpu()
        classes = [names.classes.get(label, "") for label in found.get_field("labels")[best].tolist()]
        return Regions(picture.size, boxes, classes, scores, [{}] * len(best), torch.empty(0)).draw(picture)
