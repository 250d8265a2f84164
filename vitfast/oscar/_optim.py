"""The optimizer and schedules that Oscar's scripts import."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import ParamsT


class AdamW(Optimizer):
    """The 2019 AdamW: `eps` joins sqrt(v) before the bias correction, and the decay follows the step.

    Both differences from torch's only rescale its arguments, so a step is still torch's one fused kernel.

    Args:
        params: the parameters, or groups of them with settings of their own.
        lr: the learning rate.
        betas: the decay of the gradient's running mean, and of its square's.
        eps: keeps the divisor above zero.
        weight_decay: each step shrinks the weights by `lr` times this.
        correct_bias: False leaves out the correction of both means, as BERT's own optimizer did.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
    ) -> None:
        if lr < 0 or eps < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"lr and eps must be at least 0 and betas in [0, 1), not {lr}, {eps}, {betas}")
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "correct_bias": correct_bias})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            alike = defaultdict(list)
            for param in group["params"]:
                if param.grad is None:
                    continue
                if not (state := self.state[param]):
                    state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
                state["step"] += 1
                alike[state["step"], param.device].append(param)
            for (step, _), params in alike.items():
                self._update(params, step, group)
        return loss

    def _update(self, params: list[Tensor], step: int, group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        first, second = 1 - beta1**step, math.sqrt(1 - beta2**step)
        decay = group["lr"] * group["weight_decay"]
        lr = group["lr"] * (1 - decay) * (1 if group["correct_bias"] else first / second)
        adamw(
            params,
            [param.grad for param in params if param.grad is not None],
            [self.state[param]["exp_avg"] for param in params],
            [self.state[param]["exp_avg_sq"] for param in params],
            [],
            list(params[0].new_full((len(params),), step - 1, dtype=torch.float32)),
            fused=True,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=decay / lr if lr else 0.0,
            eps=group["eps"] / second,
            maximize=False,
        )


class WarmupConstantSchedule(LambdaLR):
    """The rate rises from 0 over `warmup_steps`, and stays.

    Args:
        optimizer: the one whose rates are scaled.
        warmup_steps: the steps to the full rate.
        last_epoch: the last step that was taken, or -1 to start anew.
    """

    def __init__(self, optimizer: Optimizer, warmup_steps: int, last_epoch: int = -1) -> None:
        super().__init__(
            optimizer, lambda step: step / warmup_steps if step < warmup_steps else 1, last_epoch
        )


class WarmupLinearSchedule(LambdaLR):
    """The rate rises from 0 over `warmup_steps`, and falls to 0 at step `t_total`.

    Args:
        optimizer: the one whose rates are scaled.
        warmup_steps: the steps to the full rate.
        t_total: the run's length in steps.
        last_epoch: the last step that was taken, or -1 to start anew.
    """

    def __init__(self, optimizer: Optimizer, warmup_steps: int, t_total: int, last_epoch: int = -1) -> None:
        def factor(step: int) -> float:
            if step < warmup_steps:
                return step / warmup_steps
            return max(0, t_total - step) / max(1, t_total - warmup_steps)

        super().__init__(optimizer, factor, last_epoch)
