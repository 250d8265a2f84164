"""An op examines its arguments once for each signature, not at each call.

A *signature* is all there is to know of a call but its tensors' values and addresses: their shapes, strides,
dtypes, devices, alignment and need of gradients, the other arguments, and the state of autograd, autocast and
`vitfast.backend`. A *plan* is whatever an op works out from one. It must hold on to no tensor.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from vitfast.ops._forcing import forced_by_block
from vitfast.ops._torch_state import is_eager, may_autocast

try:
    from vitfast._C import signature
except ImportError:  # the references serve, and `choose` says why

    def signature(*values: Any) -> bytes | None:
        return None


Plan = TypeVar("Plan")

MOST_PLANS = 256  # for each planner. Packed batches bring a new signature at nearly every step.
_tables: list[dict[bytes, Any]] = []


def planned(planner: Callable[..., Plan]) -> Callable[..., Plan]:
    """Keep what `planner` returns for each signature. A tracer, a mode or a subclass gets a new plan."""
    plans: dict[bytes, Plan] = {}
    _tables.append(plans)

    @functools.wraps(planner)
    def find(*arguments: Any) -> Plan:
        if not is_eager():
            return planner(*arguments)
        autocast = may_autocast() and _autocast_state()
        key = signature(forced_by_block(), torch.is_grad_enabled(), autocast, *arguments)
        if (plan := plans.get(key)) is None:  # type: ignore[arg-type]
            plan = planner(*arguments)
            if len(plans) >= MOST_PLANS:
                plans.clear()
            if key is not None and MOST_PLANS:
                plans[key] = plan
        return plan

    return find


def forget_plans() -> None:
    """For a change that no signature shows, such as a kernel that has failed or a new launch table."""
    for plans in _tables:
        plans.clear()


def _autocast_state() -> tuple[Any, ...]:
    """Tensors on other devices have no kernels, and the references ask autocast for themselves."""
    on_cpu, on_gpu = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return on_cpu and torch.get_autocast_dtype("cpu"), on_gpu and torch.get_autocast_dtype("cuda")
