"""What a model family tells the loop."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import default_collate

from vitfast.training._recipe import Recipe
from vitfast.training._run import Run
from vitfast.training._settings import Settings

Sample = str | Image.Image


def decay_groups(model: nn.Module) -> list[dict[str, object]]:
    """For an optimizer: the matrices, and then the biases and norms, which have no weight decay."""
    params = [param for param in model.parameters() if param.requires_grad]
    return [
        {"params": [param for param in params if param.dim() > 1]},
        {"params": [param for param in params if param.dim() <= 1], "weight_decay": 0.0},
    ]


class Task:
    """A model, its data and its loss. Override `losses`; every other method has a default.

    Args:
        model: what is trained.
        data: has `len` and integer indexing. It may draw from the global generators of torch, numpy and
            `random`, which are seeded for each example.
    """

    def __init__(self, model: nn.Module, data: Any) -> None:
        self.model, self.data = model, data

    def collate(self, examples: list[Any]) -> Any:
        """Make a batch. The default is torch's.

        Args:
            examples: items of `data`.
        """
        return default_collate(examples)

    def losses(self, batch: Any) -> Mapping[str, Tensor]:
        """Named losses, whose sum is minimised. Called under autocast.

        A scalar is a mean over the batch's examples. Where batches hold different numbers of what a loss
        counts, such as tokens, give a vector of its terms: their mean is then taken over the whole step.

        Args:
            batch: what `collate` made, on the device.
        """
        raise NotImplementedError

    def counts(self, batch: Any) -> Mapping[str, int]:
        """The terms that each vector of `losses` will have. It is asked only under `accumulate`.

        The default calls `losses` once more, without gradients. Override it where the batch tells.

        Args:
            batch: one that `losses` is yet to see.
        """
        return {name: loss.numel() for name, loss in self.losses(batch).items()}

    def weights(self, first: Mapping[str, Tensor], later: Sequence[Any], run: Run) -> list[dict[str, Tensor]]:
        """For each of this rank's passes, the factor on the terms of each vector of `losses`.

        Args:
            first: the vectors of the step's first pass.
            later: the batches of its other passes.
            run: this rank's view of the run. Gradients are averaged over its ranks.
        """
        with run.preview():
            others = [self.counts(batch) for batch in later]
        own = [terms.numel() + sum(other[name] for other in others) for name, terms in first.items()]
        run.average_([counts := torch.tensor(own, dtype=torch.float32).to(run.device, non_blocking=True)])
        return [dict(zip(first, 1 / counts.clamp(min=1 / run.ranks), strict=True))] * (1 + len(later))

    def evaluate(self, run: Run) -> Mapping[str, float]:
        """Metrics, usually from `run.map`. Called on every rank, in eval mode and without gradients.

        Args:
            run: this rank's view of the run.
        """
        return {}

    def samples(self, run: Run) -> Mapping[str, Sample]:
        """Named texts and PIL pictures for TensorBoard. Called on rank 0 at each checkpoint, in eval mode.

        Args:
            run: its view of the run. The other ranks take no part.
        """
        return {}

    def batches(self, run: Run) -> Iterator[Any]:
        """This rank's batches from `run.step` on. Zip several `run.batches` for several sources.

        Args:
            run: this rank's view of the run.
        """
        return run.batches(self.data, self.collate)

    def step(self, batches: Sequence[Any], run: Run) -> Mapping[str, Tensor | float]:
        """Leave this rank's gradients in `.grad`, through `run.backward`.

        Args:
            batches: this rank's `accumulate` batches.
            run: this rank's view of the run.

        Returns:
            Numbers to log, under the same names on every rank. One that is not finite ends the run. One
            with a slash in its name is left off the progress bar.
        """
        means: dict[str, Tensor | float] = defaultdict(float)
        for index, batch in enumerate(batches):
            with run.no_sync() if index + 1 < len(batches) else nullcontext():
                losses = run.forward(self.losses, batch)
                if index == 0:
                    vectors = {name: loss.detach() for name, loss in losses.items() if loss.dim()}
                    weights = self.weights(vectors, batches[1:], run) if vectors else []
                shares = {
                    name: (loss.float() * (weights[index][name] if loss.dim() else 1 / len(batches))).sum()
                    for name, loss in losses.items()
                }
                run.backward(torch.stack(list(shares.values())).sum())
            for name, share in shares.items():
                means[name] += share.detach()
        return means

    def optimizer(self, settings: Settings) -> torch.optim.Optimizer:
        """AdamW, with no decay on biases and norms. The model is on its device by now.

        Args:
            settings: the run's, with `lr` and `weight_decay`.
        """
        groups = decay_groups(self.model)
        return torch.optim.AdamW(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)

    def schedule(self, run: Run) -> float:
        """The factor on each group's learning rate at `run.step`: linear warm-up, then linear decay.

        Args:
            run: gives `step`, `warmup_steps` and `steps`.
        """
        if run.step < run.warmup_steps:
            return (run.step + 1) / run.warmup_steps
        return (run.steps - run.step) / (run.steps - run.warmup_steps)

    def save(self, folder: Path) -> None:
        """Write what users load: the model, its tokenizer. The files move into `out` once all are whole.

        Args:
            folder: an empty one, to write into.
        """
        if hasattr(self.model, "save_pretrained"):
            self.model.save_pretrained(folder)  # type: ignore[operator]

    def recipe(self) -> Recipe:
        """Whatever else decides the result, and so may not change in a resumed run, as JSON values.

        It is asked for once, before the first step. Give teachers and data by their `fingerprint`.
        """
        return {}

    def state_dict(self) -> dict[str, Any]:
        """State beyond the model's and the optimizer's: tensors and JSON values, nested. Rank 0's is kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up that state when a run resumes.

        Args:
            state: what `state_dict` returned.
        """
