"""The loop. A task makes a step's gradients, and everything after that is the same for all tasks."""

import glob
import itertools
import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitfast._old_files import current_training_state
from vitfast.io import check_vacant, staged_folder, write_json
from vitfast.training._checkpoint import checkpoints, load_checkpoint, remove_unfinished, save_checkpoint
from vitfast.training._folder import METRICS_NAME, claimed, record_launch
from vitfast.training._log import Log
from vitfast.training._order import derive_seed, seed_host
from vitfast.training._recipe import Recipe, changes
from vitfast.training._replica import Replica
from vitfast.training._run import Run
from vitfast.training._settings import Settings
from vitfast.training._task import Task


class DivergedError(ValueError):
    """A loss, gradient or weight is not finite. Nothing was saved after it."""


def train(task: Task, settings: Settings) -> dict[str, float]:
    """Train `task.model` in place, on as many ranks as were launched.

    Args:
        task: the model, its data and its loss.
        settings: the run's length, rate, device and folder. A folder is refused if another run is using
            it, or if it holds a model that is not this run's.

    Returns:
        The last evaluation. No rank returns before all files are written.
    """
    run = Run(settings)
    with claimed(run):
        metrics = _train(_Loop(task, run))
    run.gather([])  # a barrier
    return metrics


def _train(loop: "_Loop") -> dict[str, float]:
    run, settings, batches = loop.run, loop.run.settings, loop.start()
    with closing(Log(run)) as log:
        while run.step < run.steps:
            log.start_step()
            loop.step(list(itertools.islice(batches, settings.accumulate)), log)
            if run.step % settings.save_every == 0 or run.step == run.steps:
                log.flush()
                loop.save()
                loop.show(log)
            if settings.eval_every and run.step % settings.eval_every == 0 and run.step < run.steps:
                log.evaluation(loop.evaluate())
        log.evaluation(metrics := loop.evaluate())
    if loop.out is not None and run.rank == 0:
        with staged_folder(loop.out) as stage:
            write_json(stage / METRICS_NAME, metrics)
    return metrics


class _Loop:
    def __init__(self, task: Task, run: Run) -> None:
        self.task, self.run, settings = task, run, run.settings
        self.out = None if settings.out is None else Path(settings.out)
        run.steps = settings.steps_for(len(task.data))
        task.model.to(run.device).train().zero_grad()
        self.optimizer = task.optimizer(settings)
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        self.params = [param for group in self.optimizer.param_groups for param in group["params"]]

    def start(self) -> Iterator[object]:
        """Take up the last checkpoint, if there is one. Returns the batches from there on."""
        run, task = self.run, self.task
        found = [] if self.out is None else checkpoints(self.out)
        state = current_training_state(load_checkpoint(found[-1])) if found else {}
        run.step = state.get("step", 0)
        if len(set(run.gather([run.step]))) > 1:
            raise ValueError(f"the ranks see different checkpoints: {self.out} must be on a shared disk")
        batches = task.batches(run)
        self.recipe = self._recipe()
        if state:
            self._restore(state, found[-1])
        if run.rank == 0 and run.step < run.steps < run.warmup_steps:
            warnings.warn(
                f"the warm-up takes {run.warmup_steps:,} steps, the run only {run.steps:,}: lower --warmup",
                stacklevel=1,
            )
        if self.out is not None and run.rank == 0:
            remove_unfinished(self.out)
            record_launch(self.out, run, self.recipe)
            if state and run.step >= run.steps:  # it may have been killed between its last two files
                with staged_folder(self.out) as stage:
                    task.save(stage)
        if run.ranks > 1:
            run._replica = Replica(task.model, self.params, run.device)
        return batches

    def step(self, batches: list[object], log: Log) -> None:
        run, optimizer, scaler = self.run, self.optimizer, self.run.scaler
        self._seed("step")
        factor = self.task.schedule(run)
        for group, rate in zip(optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        values = self.task.step(batches, run)
        if run._replica is not None:
            run._replica.finish_step()
            values = self._average(values)
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.get_total_norm([param.grad for param in self.params if param.grad is not None])
        logged, size = {name: float(value) for name, value in values.items()}, float(norm)
        # Under float16 a gradient that overflows is expected: the scaler skips the step and lowers its scale.
        checked = logged if scaler.is_enabled() else {**logged, "the gradient norm": size}
        for name, value in checked.items():
            if not math.isfinite(value):
                raise self._diverged(f"{name} is {value} at step {run.step + 1}")
        if 0 < run.settings.clip < size:
            torch.nn.utils.clip_grads_with_norm_(self.params, run.settings.clip, norm)
        scaler.step(optimizer)
        scaler.update()
        self.task.model.zero_grad()
        optimizer.zero_grad()  # it may train more than the model
        run.step += 1
        log.step(logged, lr=optimizer.param_groups[0]["lr"], gradient_norm=size)

    def evaluate(self) -> dict[str, float]:
        if self.run._replica is not None:
            self.run._replica.share_buffers()
        with self._inference():
            return {name: float(value) for name, value in self.task.evaluate(self.run).items()}

    def show(self, log: Log) -> None:
        if self.out is not None and self.run.rank == 0:
            with self._inference(), self.run.autocast():
                log.samples(self.task.samples(self.run))

    def save(self) -> None:
        run, task = self.run, self.task
        if not all(param.isfinite().all() for param in self.params):
            raise self._diverged(f"a weight is not finite after step {run.step}")
        if self.out is None or run.rank > 0:
            return
        state = {
            "step": run.step,
            "recipe": self.recipe,
            "model": task.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": run.scaler.state_dict(),
            "task": task.state_dict(),
        }
        with staged_folder(self.out) as stage:  # the model takes its place after the checkpoint
            task.save(stage)
            if not checkpoints(self.out):
                check_vacant(self.out, *map(glob.escape, os.listdir(stage)))
            save_checkpoint(self.out, run.step, state, run.settings.keep)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.task.model.modules()]
        self.task.model.eval()
        self._seed("evaluate")
        with torch.no_grad():
            yield
        for module, training in modes:
            module.training = training

    def _restore(self, state: dict[str, Any], path: Path) -> None:
        if changed := list(changes(state["recipe"], self.recipe)):
            raise ValueError(f"cannot resume from {path}: {'; '.join(changed)}")
        try:
            self.task.model.load_state_dict(state["model"])
        except RuntimeError as error:
            raise ValueError(f"cannot resume from {path}, of another model: {error!s:.300}") from error
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.run.scaler.load_state_dict(state["scaler"])
        self.task.load_state_dict(state["task"])

    def _recipe(self) -> Recipe:
        sources = {"the data's (examples, batch size)": self.run._sources}
        return json.loads(json.dumps({**self.run.settings.recipe(), **sources, **self.task.recipe()}))

    def _seed(self, purpose: str) -> None:
        """The random state follows from the step, so a checkpoint need not hold any."""
        run = self.run
        seed_host(seed := derive_seed(run.settings.seed, purpose, run.step, run.rank))
        if run.device.type != "cpu":
            torch.manual_seed(seed)

    def _average(self, values: Mapping[str, Tensor | float]) -> Mapping[str, Tensor | float]:
        zero = torch.zeros((), device=self.run.device)
        means = {name: zero + values[name] for name in sorted(values)}
        self.run.average_(list(means.values()))
        return means

    def _diverged(self, what: str) -> DivergedError:
        found = [] if self.out is None else checkpoints(self.out)
        kept = f"The last good checkpoint is {found[-1]}" if found else "Nothing was saved"
        return DivergedError(f"training diverged: {what}. {kept}")
