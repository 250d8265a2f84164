"""The progress bar and the TensorBoard log, both kept by rank 0."""

import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import numpy as np
from tqdm import tqdm

from vitfast._extras import import_extra
from vitfast.training._run import Run
from vitfast.training._task import Sample


class Log:
    def __init__(self, run: Run) -> None:
        self._run, self._writer = run, None
        if run.rank == 0 and run.settings.out is not None:
            writer = import_extra("torch.utils.tensorboard", "train").SummaryWriter
            # The purge hides what a killed run logged after its last checkpoint.
            self._writer = writer(Path(run.settings.out, "logs"), purge_step=run.step + 1)
        interval = 0.1 if sys.stderr.isatty() else 30  # a batch job's log file gets few lines
        self._bar = tqdm(
            total=run.steps, initial=run.step, unit="step", mininterval=interval, disable=run.rank > 0
        )
        self._window: dict[str, list[float]] = defaultdict(list)
        self._seconds, self._clock = 0.0, time.perf_counter()

    def step(self, values: Mapping[str, float], **details: float) -> None:
        """Every `log_every` steps, write the means since the last time. The bar shows `values` only."""
        run = self._run
        for name, value in {**values, **details}.items():
            self._window[name].append(value)
        self._seconds += time.perf_counter() - self._clock
        if run.step % run.settings.log_every == 0 or run.step == run.steps:
            means = {name: fmean(window) for name, window in self._window.items()}
            examples = max(map(len, self._window.values())) * sum(size for _, size in run._sources)
            self._write("train", {**means, "examples_per_second": examples / self._seconds})
            self._bar.set_postfix({name: means[name] for name in values if "/" not in name}, refresh=False)
            self._window.clear()
            self._seconds = 0.0
        self._bar.update()

    def start_step(self) -> None:
        self._clock = time.perf_counter()

    def evaluation(self, metrics: Mapping[str, float]) -> None:
        self._write("eval", metrics)
        if metrics and self._run.rank == 0:
            listed = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            self._bar.write(f"step {self._run.step}: {listed}", file=sys.stderr)

    def samples(self, samples: Mapping[str, Sample]) -> None:
        if self._writer is None:
            return
        for name, sample in samples.items():
            if isinstance(sample, str):  # indented, so that it is not read as Markdown
                self._writer.add_text(f"samples/{name}", textwrap.indent(sample, "    "), self._run.step)
            else:
                pixels = np.asarray(sample.convert("RGB"))
                self._writer.add_image(f"samples/{name}", pixels, self._run.step, dataformats="HWC")

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        self._bar.close()
        if self._writer is not None:
            self._writer.close()

    def _write(self, group: str, values: Mapping[str, float]) -> None:
        if self._writer is not None:
            for name, value in values.items():
                self._writer.add_scalar(f"{group}/{name}", value, self._run.step)
