"""The detector as a task of the training loop."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vitfast.io import check_memory
from vitfast.training import Run, Settings, Task
from vitfast.vinvl._corpus import Augmented, Corpus
from vitfast.vinvl._evaluation import Evaluation
from vitfast.vinvl._model import AttrRCNN

_DROPS = (2 / 3, 8 / 9)  # the shares of a run after which the rate falls tenfold


class Detection(Task):
    """`start` is a fingerprint of the weights that the run began with, if that is known."""

    model: AttrRCNN

    def __init__(
        self, model: AttrRCNN, corpus: Corpus, evaluation: Evaluation | None, adamw: bool, start: str | None
    ) -> None:
        super().__init__(model, Augmented(corpus, model.cfg))
        self.evaluation, self.adamw, self.start = evaluation, adamw, start

    def batches(self, run: Run) -> Iterator[Any]:
        count = run.settings.batch_size // run.ranks // run.settings.accumulate
        side = min(max(self.model.cfg.INPUT.MIN_SIZE_TRAIN), self.model.cfg.INPUT.MAX_SIZE_TRAIN)
        check_memory(f"a batch of {count:,} pictures", 2 * count * 12 * side**2, "--batch-size")
        return super().batches(run)

    def collate(self, examples: list[Any]) -> Any:
        return [list(part) for part in zip(*examples, strict=True)]

    def losses(self, batch: Any) -> Mapping[str, Tensor]:
        return self.model(*batch)

    def evaluate(self, run: Run) -> Mapping[str, float]:
        return {} if self.evaluation is None else self.evaluation(self.model, run)

    def optimizer(self, settings: Settings) -> torch.optim.Optimizer:
        if self.adamw:
            return super().optimizer(settings)
        params = [param for param in self.model.parameters() if param.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [param for param in params if param.dim() > 1]},
            {"params": [param for param in params if param.dim() == 1], "weight_decay": 0.0},
        ]
        return torch.optim.SGD(groups, settings.lr, momentum=0.9, weight_decay=settings.weight_decay)

    def schedule(self, run: Run) -> float:
        if self.adamw or run.step < run.warmup_steps:
            return super().schedule(run)
        return 0.1 ** sum(run.step >= share * run.steps for share in _DROPS)

    def recipe(self) -> dict[str, Any]:
        settings = json.loads(json.dumps({**self.model.cfg.MODEL, **self.model.cfg.INPUT}, default=str))
        start = {"--backbone or --detector": self.start} if self.start else {}
        data = self.data.corpus.fingerprint()
        return {"--optimizer": "adamw" if self.adamw else "sgd", "--data": data, **start, **settings}
