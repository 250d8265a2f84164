"""What every training command lets its user choose."""

import math
import os
from dataclasses import dataclass
from typing import Annotated, Any

import torch

from vitfast.io import BATCH, COUNT, WORKERS, Range, check_fields

_AMOUNT = Range(0, 1e9)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. docs/training.md describes each."""

    out: str | os.PathLike[str] | None = None  # None writes nothing
    resume: bool = False
    steps: Annotated[int | None, COUNT] = None  # wins over `epochs`
    epochs: Annotated[float, Range(0, 1e6)] = 1.0
    batch_size: Annotated[int, BATCH] = 32  # examples a step, over all ranks and accumulated passes
    accumulate: Annotated[int, BATCH] = 1
    lr: Annotated[float, _AMOUNT] = 1e-4
    weight_decay: Annotated[float, _AMOUNT] = 0.01
    warmup: Annotated[float, _AMOUNT] = 0.1  # steps; below 1, a share of all steps
    clip: Annotated[float, _AMOUNT] = 1.0  # 0 for none
    seed: Annotated[int, Range(0, 2**64 - 1)] = 0
    device: torch.device | str | None = None  # None takes a GPU if there is one
    dtype: torch.dtype = torch.float32  # of autocast; parameters keep their own
    workers: Annotated[int, WORKERS] = 0
    save_every: Annotated[int, COUNT] = 1000
    keep: Annotated[int, COUNT] = 2
    eval_every: Annotated[int, Range(0, COUNT.most)] = 0  # 0 evaluates at the end only
    log_every: Annotated[int, COUNT] = 10

    def __post_init__(self) -> None:
        check_fields(self)
        if self.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype must be torch.float32, bfloat16 or float16, not {self.dtype!r}")

    def steps_for(self, examples: int) -> int:
        return self.steps or math.ceil(self.epochs * examples / self.batch_size)

    def recipe(self) -> dict[str, Any]:
        """The settings that a resumed run may not change."""
        names = "batch_size", "lr", "weight_decay", "warmup", "clip", "seed"
        return {name: getattr(self, name) for name in names}
