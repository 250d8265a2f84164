"""One process's view of a run: its device and precision, its share of the data, and the other ranks."""

import atexit
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from vitfast._extras import import_extra
from vitfast.training._order import Examples, Seeded, derive_seed, shuffled
from vitfast.training._replica import Losses, Replica
from vitfast.training._settings import Settings

Collate = Callable[[list[Any]], Any]
Batch = TypeVar("Batch")
Item = TypeVar("Item")


class Run:
    """Made by `train`. For evaluation alone, make one, move the model to `device` and call `map`.

    Args:
        settings: the run's `Settings`.

    Attributes:
        step: optimizer steps done so far, of `steps`.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        device = torch.device(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._accelerate = import_extra("accelerate", "train")
        self._state = self._accelerate.PartialState(
            cpu=device.type == "cpu", timeout=timedelta(seconds=settings.timeout)
        )
        self.rank: int = self._state.process_index
        self.ranks: int = self._state.num_processes
        self.device: torch.device = self._state.device if self.ranks > 1 else device
        if self.ranks > 1:
            atexit.register(self._state.destroy_process_group)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=settings.dtype == torch.float16)
        self.step, self.steps = 0, settings.steps or 0
        self._sources: list[tuple[int, int]] = []  # (examples, batch size) of each call of `batches`
        self._replica: Replica | None = None  # in training on several ranks

    @property
    def warmup_steps(self) -> int:
        warmup = self.settings.warmup
        return round(warmup * self.steps if warmup < 1 else warmup)

    def pass_size(self, batch_size: int | None = None) -> int:
        """The examples in one pass of one rank.

        Args:
            batch_size: examples a step over all ranks, by default that of the settings.
        """
        return math.ceil((batch_size or self.settings.batch_size) / self.ranks / self.settings.accumulate)

    def autocast(self) -> torch.autocast:
        dtype = self.settings.dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)

    def forward(self, losses: Callable[[Batch], Losses], batch: Batch) -> Losses:
        """One pass, under autocast. The `backward` that follows averages gradients over the ranks as it goes.

        Args:
            losses: gives named losses, as `Task.losses` does.
            batch: its argument.
        """
        with self.autocast():
            call = functools.partial(losses, batch)
            return call() if self._replica is None else self._replica.forward(call)

    def no_sync(self) -> AbstractContextManager[None]:
        """For every pass of a step but the last: its gradients stay on this rank for now."""
        return nullcontext() if self._replica is None else self._replica.no_sync()

    @contextmanager
    def preview(self) -> Iterator[None]:
        """For a look at passes to come: under autocast, with no gradients, and with their random numbers."""
        devices = [self.device] if self.device.type == "cuda" else []
        with torch.no_grad(), self.autocast(), torch.random.fork_rng(devices, device_type="cuda"):
            yield

    def backward(self, loss: Tensor) -> None:
        """Backward, with float16's loss scale. The loop takes the scale off once, at the step's end.

        Args:
            loss: a scalar.
        """
        self.scaler.scale(loss).backward()
        if self._replica is not None:
            self._replica.note_backward()

    def average_(self, tensors: Sequence[Tensor]) -> None:
        """Replace each float tensor by its mean over the ranks, in one all-reduce.

        Args:
            tensors: of the same shapes on every rank.
        """
        if self.ranks == 1 or not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.ranks)
        dist.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))

    def gather(self, items: list[Item]) -> list[Item]:
        """Every rank's items, in order of rank, on every rank.

        Args:
            items: this rank's. They must be picklable.
        """
        return self._accelerate.utils.gather_object(items)

    def batches(self, data: Examples, collate: Collate, batch_size: int | None = None) -> Iterator[Any]:
        """This rank's share of endless shuffled batches, `accumulate` of them a step, from `step` on.

        Args:
            data: has `len` and integer indexing.
            collate: makes a batch of a list of examples.
            batch_size: examples a step over all ranks, by default that of the settings.
        """
        batch_size = batch_size or self.settings.batch_size
        parts = self.ranks * self.settings.accumulate
        if not len(data):
            raise ValueError("there are no examples to train on")
        if batch_size % parts:
            raise ValueError(
                f"a batch of {batch_size} does not divide evenly among {self.ranks} rank(s) "
                f"of {self.settings.accumulate} accumulated pass(es)"
            )
        seed = derive_seed(self.settings.seed, "source", len(self._sources))
        self._sources.append((len(data), batch_size))
        order = shuffled(len(data), seed, self.step * batch_size)
        pieces = (list(itertools.islice(order, batch_size // parts)) for _ in itertools.count())
        return self._load(Seeded(data, seed), itertools.islice(pieces, self.rank, None, self.ranks), collate)

    @torch.no_grad()
    def map(
        self,
        function: Callable[[Any], Iterable[Item]],
        data: Examples,
        collate: Collate,
        batch_size: int | None = None,
    ) -> list[Item]:
        """The items that `function` makes of each batch of `data`, in order, on every rank.

        Ranks share out the batches, and no example is dropped or repeated.

        Args:
            function: runs on each batch under autocast, and returns values that are on the host.
            data: has `len` and integer indexing.
            collate: makes a batch of a list of examples.
            batch_size: for each rank, by default that of a training pass.
        """
        size = batch_size or self.pass_size()
        starts = range(0, len(data), size)[self.rank :: self.ranks]
        keys = ([(i, i) for i in range(start, min(start + size, len(data)))] for start in starts)
        batches = self._load(Seeded(data, 0), keys, collate)
        results = []
        progress = tqdm(starts, "evaluate", unit="batch", leave=False, disable=self.rank > 0 or None)
        for start, batch in zip(progress, batches, strict=True):
            with self.autocast():
                results.append((start, list(function(batch))))
        return [item for _, items in sorted(self.gather(results), key=lambda r: r[0]) for item in items]

    def _load(self, data: Seeded, keys: Iterable[list[tuple[int, int]]], collate: Collate) -> Iterator[Any]:
        loader = DataLoader(
            data,
            batch_sampler=keys,
            collate_fn=collate,
            num_workers=self.settings.workers,
            pin_memory=self.device.type == "cuda",
        )
        return (self._accelerate.utils.send_to_device(b, self.device, non_blocking=True) for b in loader)
