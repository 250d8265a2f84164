"""One rank's copy of what is trained, under DistributedDataParallel."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Losses = Mapping[str, Tensor]


class _Passes(nn.Module):
    """DDP wraps a module's `forward`, while a task may call any part of its model, and several times."""

    def __init__(self, model: nn.Module, params: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self.model, self.params = model, nn.ParameterList(params)  # a task may train more than its model
        self.anchor = nn.Parameter(torch.zeros((), device=device))  # gives an empty pass a backward

    def forward(self, losses: Callable[[], Losses]) -> dict[str, Tensor]:
        return dict(losses())


class Replica:
    """Averages gradients over the ranks during backward. Making one copies rank 0's weights to the others."""

    def __init__(self, model: nn.Module, params: Sequence[Tensor], device: torch.device) -> None:
        if not all(isinstance(param, nn.Parameter) for param in params):
            raise ValueError("on several ranks, every tensor of the optimizer must be an nn.Parameter")
        self._passes = _Passes(model, params, device)
        frozen = [param for param in params if not param.requires_grad]
        for param in frozen:  # DDP would never average one that the task thaws later
            param.requires_grad_(True)
        self._ddp = DistributedDataParallel(
            self._passes, find_unused_parameters=True, gradient_as_bucket_view=True
        )
        for param in frozen:
            param.requires_grad_(False)
        self.no_sync = self._ddp.no_sync
        self._will_average = self._is_averaged = False

    def forward(self, losses: Callable[[], Losses]) -> Losses:
        self._will_average = self._ddp.require_backward_grad_sync
        return self._ddp(losses)

    def note_backward(self) -> None:
        self._is_averaged, self._will_average = self._will_average, False

    def finish_step(self) -> None:
        """A step whose last backward went around `forward` is averaged by a pass that adds zero."""
        if not self._is_averaged:
            used = [self._passes.anchor, *(x for x in self._passes.params if x.grad is not None)]
            self._ddp(lambda: {"zero": 0 * torch.stack([x.sum() for x in used]).sum()})["zero"].backward()
        self._is_averaged = False

    @torch.no_grad()
    def share_buffers(self) -> None:
        """Give every rank the buffers that rank 0 saves. DDP does so only as a pass begins."""
        self._ddp(dict)
