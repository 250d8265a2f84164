"""What every training command lets its user choose."""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch

_AT_LEAST = {
    **dict.fromkeys(("steps", "batch_size", "accumulate", "save_every", "keep", "log_every"), 1),
    **dict.fromkeys(("epochs", "lr", "weight_decay", "warmup", "clip", "seed", "eval_every", "workers"), 0),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. docs/training.md describes each."""

    out: str | os.PathLike[str] | None = None  # None writes nothing
    resume: bool = False
    steps: int | None = None  # wins over `epochs`
    epochs: float = 1.0
    batch_size: int = 32  # examples per optimizer step, over all ranks and accumulated passes
    accumulate: int = 1
    lr: float = 1e-4
    weight_decay: float = 0.01
    warmup: float = 0.1  # steps; below 1, a share of all steps
    clip: float = 1.0  # 0 for none
    seed: int = 0
    device: torch.device | str | None = None  # None takes a GPU if there is one
    dtype: torch.dtype = torch.float32  # of autocast; parameters keep their own
    workers: int = 0
    save_every: int = 1000
    keep: int = 2
    eval_every: int = 0  # 0 evaluates at the end only
    log_every: int = 10

    def __post_init__(self) -> None:
        for name, least in _AT_LEAST.items():
            if (value := getattr(self, name)) is not None and not least <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least {least}, not {value}")
        if self.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype must be torch.float32, bfloat16 or float16, not {self.dtype!r}")

    def steps_for(self, examples: int) -> int:
        return self.steps or math.ceil(self.epochs * examples / self.batch_size)

    def recipe(self) -> dict[str, Any]:
        """The settings that a resumed run may not change."""
        names = "batch_size", "lr", "weight_decay", "warmup", "clip", "seed"
        return {name: getattr(self, name) for name in names}
