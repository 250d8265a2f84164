"""The strongest forms of the peers. Some compete only on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_SDPA_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def sdpa_forms(work: Callable[[], Any], device: str) -> dict[str, Callable[[], Any]]:
    """`work` calls SDPA: as torch dispatches it, and on a GPU through each back end that accepts it."""
    forms = {"SDPA": work}
    for name, backend in _SDPA_BACKENDS.items() if device == "cuda" else ():
        forced = functools.partial(_through, backend, work)
        try:
            forced()
        except RuntimeError:
            continue
        forms[f"SDPA {name}"] = forced
    return forms


def _through(backend: SDPBackend, work: Callable[[], Any]) -> Any:
    with sdpa_kernel(backend):
        return work()


def eager_and_compiled(name: str, function: Callable[..., Any], device: str) -> dict[str, Callable[..., Any]]:
    if device == "cpu":
        return {name: function}
    torch.compiler.reset()
    return {name: function, f"{name}, compiled": torch.compile(function, dynamic=False)}


def with_gradients(function: Callable[..., Any], inputs: list[torch.Tensor], upstream: torch.Tensor) -> Any:
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], upstream)
