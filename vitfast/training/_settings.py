"""What every training command lets its user choose."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch

from vitfast.io import BATCH, COUNT, WORKERS, Range, check_fields

_AMOUNT = Range(0, 1e9)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run.

    Args:
        out: the folder for the model, checkpoints and logs. None writes nothing.
        resume: go on from the last checkpoint in `out`, if there is one.
        steps, epochs: the run's length. `steps` wins.
        batch_size: examples a step, over all ranks and accumulated passes.
        accumulate: the passes that each rank splits its share into.
        lr, weight_decay: of AdamW.
        warmup: steps, or below 1 a share of all steps.
        clip: the largest gradient norm, or 0 for no limit.
        seed: of the data's order, augmentation and dropout.
        device: None takes a GPU if there is one.
        dtype: of autocast. Parameters keep their own.
        workers: the data-loading processes of each rank.
        save_every, keep: the steps between checkpoints, and how many stay.
        eval_every: the steps between evaluations, or 0 for the end only.
        log_every: the steps between TensorBoard points.
        timeout: the seconds that a rank waits for the others, as when one scores captions.
        command: the words that started the run, for its record in `out`.
    """

    out: str | os.PathLike[str] | None = None
    resume: bool = False
    steps: Annotated[int | None, COUNT] = None
    epochs: Annotated[float, Range(0, 1e6)] = 1.0
    batch_size: Annotated[int, BATCH] = 32
    accumulate: Annotated[int, BATCH] = 1
    lr: Annotated[float, _AMOUNT] = 1e-4
    weight_decay: Annotated[float, _AMOUNT] = 0.01
    warmup: Annotated[float, _AMOUNT] = 0.1
    clip: Annotated[float, _AMOUNT] = 1.0
    seed: Annotated[int, Range(0, 2**64 - 1)] = 0
    device: torch.device | str | None = None
    dtype: torch.dtype = torch.float32
    workers: Annotated[int, WORKERS] = 0
    save_every: Annotated[int, COUNT] = 1000
    keep: Annotated[int, COUNT] = 2
    eval_every: Annotated[int, Range(0, COUNT.most)] = 0
    log_every: Annotated[int, COUNT] = 10
    timeout: Annotated[int, COUNT] = 7200
    command: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype must be torch.float32, bfloat16 or float16, not {self.dtype!r}")

    def steps_for(self, examples: int) -> int:
        """The run's length in steps.

        Args:
            examples: how many make an epoch.
        """
        return self.steps or math.ceil(self.epochs * examples / self.batch_size)

    def recipe(self) -> dict[str, float]:
        """The settings that a resumed run may not change."""
        names = "batch_size", "lr", "weight_decay", "warmup", "clip", "seed"
        return {name: getattr(self, name) for name in names}
