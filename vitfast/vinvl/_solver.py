"""A detector's training settings, under the original's keys. The defaults are those of VinVL's authors."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from vitfast._old_files import FIRST_DETECTOR_DEFAULTS
from vitfast.io import BATCH, COUNT, SHARE, Range, check_limits, limits_of
from vitfast.training import Run, Settings
from vitfast.vinvl._config import Config, make_config

EDITION = 2  # of the defaults. A run keeps those that it began with
SCALES = {"MIN_SIZE_TRAIN": (448, 512, 576, 640, 704, 768, 800), "MAX_SIZE_TRAIN": 1333}
AUGMENTATION = {  # the keys of INPUT that only training reads. All are off at 0
    **dict.fromkeys(("BRIGHTNESS", "CONTRAST", "SATURATION"), Range(0, 100.0)),
    "HUE": Range(0, 0.5),
    "VERTICAL_FLIP_PROB_TRAIN": SHARE,
}

_AMOUNT = Range(0, 1e9)
_DROPS = (2 / 3, 8 / 9)  # the shares of a run after which the rate falls, if STEPS does not say
_CONTINUING_RATE = 0.002
_CHOICES = {
    "OPTIMIZER": ("sgd", "adamw"),
    "WARMUP_METHOD": ("linear", "constant"),
    "LR_POLICY": ("multistep", "linear"),
    "GRAD_CLIP": (True, False),
}
_SETTINGS = {  # the loop's name for each key
    "steps": "max_iter",
    "batch_size": "ims_per_batch",
    "lr": "base_lr",
    "weight_decay": "weight_decay",
    "warmup": "warmup_iters",
    "clip": "clip_max_norm",
    "save_every": "checkpoint_period",
    "eval_every": "test_period",
}
# In the authors' files, but they change nothing, or only under a switch that gets a warning itself.
_INERT = "BROADCAST_BUFFERS", "REDUCE_LOSS", "MIN_LR", "CROP_IOU_THRESH", "CROP_MIN_SCALE", "CROP_MAX_SCALE"


@dataclass(frozen=True, kw_only=True)
class Solver:
    """A yaml's SOLVER, in lower case."""

    optimizer: str = "sgd"
    max_iter: Annotated[int, COUNT] = 1_800_000
    ims_per_batch: Annotated[int, BATCH] = 16
    base_lr: Annotated[float, _AMOUNT] = 0.005
    bias_lr_factor: Annotated[float, _AMOUNT] = 2
    momentum: Annotated[float, SHARE] = 0.9
    weight_decay: Annotated[float, _AMOUNT] = 5e-5
    weight_decay_bias: Annotated[float, _AMOUNT] = 0
    warmup_iters: Annotated[int, Range(0, COUNT.most)] = 4000
    warmup_factor: Annotated[float | None, SHARE] = 1 / 3  # None is the loop's own warm-up, from nothing
    warmup_method: str = "linear"
    lr_policy: str = "multistep"
    steps: Annotated[tuple[float, ...] | None, _AMOUNT] = None
    gamma: Annotated[float, _AMOUNT] = 0.1
    grad_clip: bool = True
    clip_max_norm: Annotated[float, _AMOUNT] = 10
    checkpoint_period: Annotated[int, COUNT] = 1000
    test_period: Annotated[int, Range(0, COUNT.most)] = 0

    @classmethod
    def of(cls, section: Mapping[str, Any], optimizer: str | None, continuing: bool, edition: int) -> Self:
        """`section` over the defaults. `optimizer` wins over both. `continuing`: from an earlier detector."""
        given = _checked(FIRST_DETECTOR_DEFAULTS["SOLVER"] if edition == 1 else section)
        given["optimizer"] = optimizer or given.get("optimizer", "sgd")
        usual: dict[str, Any] = {"base_lr": _CONTINUING_RATE} if continuing else {}
        if given["optimizer"] == "adamw":  # which the authors did not use
            policy = "multistep" if "steps" in given else "linear"
            usual |= {"bias_lr_factor": 1, "warmup_factor": None, "lr_policy": policy}
        return cls(**usual | given)

    def settings(self) -> dict[str, float]:
        """Fields of `Settings`, for those that no flag gives."""
        values = {name: getattr(self, key) for name, key in _SETTINGS.items()}
        return values if self.grad_clip else values | {"clip": 0}

    def recipe(self) -> dict[str, Any]:
        """What decides the result besides those."""
        skipped = *_SETTINGS.values(), "grad_clip", "optimizer"
        return {key.upper(): x for key, x in dataclasses.asdict(self).items() if key not in skipped}

    def drops(self, steps: int) -> list[float]:
        """Where the rate falls, in a run of so many steps."""
        if self.lr_policy != "multistep":
            return []
        return [math.ceil(share * steps) for share in _DROPS] if self.steps is None else list(self.steps)

    def as_used(self, run: Run) -> Config:
        """The section that describes `run`."""
        values = dataclasses.asdict(self) | {key: getattr(run.settings, x) for x, key in _SETTINGS.items()}
        values |= {
            "max_iter": run.steps,
            "warmup_iters": run.warmup_steps,
            "grad_clip": run.settings.clip > 0,
        }
        values["steps"] = tuple(self.drops(run.steps))
        unused = {
            "momentum": self.optimizer != "sgd",
            "warmup_method": self.warmup_factor is None,
            "clip_max_norm": not values["grad_clip"],
            **dict.fromkeys(("steps", "gamma"), self.lr_policy != "multistep"),
        }
        return Config({key.upper(): value for key, value in values.items() if not unused.get(key)})

    def overruled(self, settings: Settings) -> list[str]:
        """The keys that flags have replaced, or that this optimizer lacks."""
        keys = [
            _SETTINGS[name] for name, value in self.settings().items() if getattr(settings, name) != value
        ]
        return [f"SOLVER.{key.upper()}" for key in keys + ["momentum"] * (self.optimizer != "sgd")]


def training_config(cfg: Config, edition: int) -> Config:
    """`cfg` without the keys that neither the detector nor its training reads."""
    used = _within(cfg, make_config({}))
    extra = {key: value for key, value in cfg.INPUT.items() if key not in used.INPUT and edition > 1}
    for key, allowed in AUGMENTATION.items():
        used.INPUT[key] = allowed.check(f"INPUT.{key}", extra.pop(key, 0))
    _warn_of_unread("INPUT", extra)
    return used


def _within(tree: Config, known: Config) -> Config:
    return Config({k: _within(tree[k], x) if isinstance(x, Config) else tree[k] for k, x in known.items()})


def _checked(section: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {
        key: int(x) if isinstance(x, float) and x.is_integer() else x for key, x in section.items()
    }
    if isinstance(clipping := values.pop("CLIP_GRADIENTS", None), Mapping):  # scene_graph_benchmark's form
        values["GRAD_CLIP"] = clipping.get("ENABLED", False)
        values["CLIP_MAX_NORM"] = clipping.get("CLIP_VALUE", 1.0)
        if values["GRAD_CLIP"] and clipping.get("CLIP_TYPE", "full_model") != "full_model":
            raise ValueError("SOLVER.CLIP_GRADIENTS.CLIP_TYPE must be 'full_model'")
    for key, choices in _CHOICES.items():
        if key in values:
            values[key] = values[key].lower() if isinstance(values[key], str) else values[key]
            if values[key] not in choices:
                raise ValueError(
                    f"SOLVER.{key} must be {' or '.join(map(repr, choices))}, not {section[key]!r}"
                )
    for key, allowed in limits_of(Solver).items():
        name = key.upper()
        if name == "STEPS" and values.get(name) is not None:
            values[name] = values[name] if isinstance(values[name], tuple) else (values[name],)
            check_limits(values, {name: allowed}, "SOLVER.")
        elif name in values and (values[name] is not None or name not in ("STEPS", "WARMUP_FACTOR")):
            allowed.check(f"SOLVER.{name}", values[name])
    known = {field.name.upper() for field in dataclasses.fields(Solver)}
    _warn_of_unread("SOLVER", {key: value for key, value in values.items() if key not in known})
    return {key.lower(): value for key, value in values.items() if key in known}


def _warn_of_unread(section: str, values: Mapping[str, object]) -> None:
    if keys := [f"{section}.{key}" for key, value in values.items() if value and key not in _INERT]:
        warnings.warn(f"training does not follow {', '.join(keys)}", stacklevel=1)
