"""Iterative gradient masking: each shared weight learns from text or from images, never from both."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from vitfast.ops import GradientMask, check_number


class IterativeMasking:
    """Keeps a `GradientMask` on its schedule, and merges by it during backward. A step is:

        text_loss.backward()                # once or several times
        with masking.image_gradients():
            image_loss.backward()           # once or several times

    Then `.grad` holds the merged gradient, to unscale, clip and step with as usual. Each image gradient is
    merged as soon as backward makes it, so there is never a second set of gradients.

    Args:
        params: the shared parameters, such as `model.encoder.parameters()`. Frozen ones are left out.
        beta: the share of their elements that learn from images in the end.
        delta: the share that each update hands over: those with the smallest text gradient.
        interval: steps between updates. The first is at step 0.
        scope: "global" ranks all elements together; "tensor" ranks within each parameter.
        group: the ranks that train this model together, if not all.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        beta: float = 0.5,
        delta: float = 0.1,
        interval: int = 1000,
        *,
        scope: str = "global",
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self.beta, self.delta = check_number("beta", beta, 0, 1), check_number("delta", delta, 0, 1)
        if self.delta == 0:
            raise ValueError("delta must be above 0")
        if operator.index(interval) < 1:
            raise ValueError(f"interval must be at least 1, not {interval}")
        self.interval, self._group = interval, group
        self._params = [param for param in params if param.requires_grad]
        self.mask = GradientMask(self._params, scope)
        self.updates = 0
        self._steps_to_update = 0
        self._watch: tuple[Tensor, RemovableHandle] | None = None

    @property
    def sparsity(self) -> float:
        """The share of elements that learn from images."""
        return self.mask.sparsity

    @property
    def total_updates(self) -> int:
        return math.ceil(round(self.beta / self.delta, 9))  # 0.27 / 0.09 is a hair above 3

    @contextmanager
    def image_gradients(self) -> Iterator[None]:
        """Enter once a step, when `.grad` holds the step's whole text gradient."""
        self._check_zeroed()
        if self._steps_to_update <= 0 and self.updates < self.total_updates:
            self._update()
        self._steps_to_update -= 1

        merged: set[int] = set()
        accumulators = [get_gradient_edge(param).node for param in self._params]  # hooks die with their nodes
        with ExitStack() as hooks:
            for index, node in enumerate(accumulators):
                hooks.enter_context(node.register_prehook(functools.partial(self._merge, index, merged)))
            yield
        for index, param in enumerate(self._params):
            if index not in merged:
                param.grad = self.mask.merge_one_(index, param.grad, None)

        if (watched := next((param for param in self._params if param.grad is not None), None)) is not None:
            self._watch = watched, watched.register_hook(self._check_zeroed)

    def state_dict(self) -> dict[str, Tensor]:
        """The mask and the place in the schedule, as CPU tensors."""
        return {**self.mask.state_dict(), "schedule": torch.tensor([self.updates, self._steps_to_update])}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on with a saved mask, from its place in the schedule.

        Args:
            state: what `state_dict` returned.
        """
        if "schedule" not in state:
            raise ValueError("state is not an IterativeMasking's state_dict: it has no 'schedule'")
        self.mask.load_state_dict(state)
        self.updates, self._steps_to_update = state["schedule"].tolist()

    def _merge(
        self, index: int, merged: set[int], grads: tuple[Tensor | None]
    ) -> tuple[Tensor | None] | None:
        """Runs just before autograd adds to `.grad`. It empties `.grad`, so autograd adopts the result."""
        param, (image,) = self._params[index], grads
        if image is None:
            return None
        held, param.grad = param.grad, None
        if index in merged and held is not None:
            # Where the mask is clear, `held` is the image gradient so far.
            image = image + held
        merged.add(index)
        return (self.mask.merge_one_(index, held, image),)

    def _update(self) -> None:
        if all(param.grad is None for param in self._params):
            raise RuntimeError("the text loss's backward must come before `image_gradients()`")
        if dist.is_available() and dist.is_initialized() and (ranks := dist.get_world_size(self._group)) > 1:
            # Every rank must rank the same numbers. The step's own all-reduce leaves a mean as it is.
            for param in self._params:
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad.div_(ranks)
                dist.all_reduce(param.grad, group=self._group)
        goal = min((self.updates + 1) * self.delta, self.beta)
        try:
            self.mask.prune_([param.grad for param in self._params], max(goal - self.sparsity, 0))
        except ValueError:
            # An overflow: it stays in `.grad`, a scaler skips this step, and the next one ranks.
            return
        self.updates += 1
        self._steps_to_update = self.interval

    def _check_zeroed(self, _: Tensor | None = None) -> None:
        """Runs at the first sign of a new step. Adding to a merged gradient would be silently wrong."""
        if self._watch is None:
            return
        (param, hook), self._watch = self._watch, None
        hook.remove()
        if param.grad is not None and param.grad.any():
            raise RuntimeError(
                "the last step's gradients were not zeroed. To accumulate, run all of a step's text batches "
                "first, and then all its image batches inside one `image_gradients()`"
            )
