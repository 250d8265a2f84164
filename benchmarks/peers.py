"""The strongest forms of the peers."""

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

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


def flex_form(work_of: Callable[[Any], Callable[[], Any]], device: str) -> dict[str, Callable[[], Any]]:
    """FlexAttention, on a GPU. It has no dropout."""
    if device == "cpu":
        return {}
    torch.compiler.reset()
    return {"FlexAttention": work_of(torch.compile(flex_attention, dynamic=False))}


def _through(backend: SDPBackend, work: Callable[[], Any]) -> Any:
    with sdpa_kernel(backend):
        return work()


def eager_and_compiled(
    name: str, function: Callable[..., Any], device: str, on_cpu: bool = False
) -> dict[str, Callable[..., Any]]:
    """Compiling for a CPU takes minutes, so it is kept for the rows that ask."""
    if device == "cpu" and not on_cpu:
        return {name: function}
    torch.compiler.reset()
    return {name: function, f"{name}, compiled": torch.compile(function, dynamic=False)}


def openvino_form(model: torch.nn.Module, example: torch.Tensor, dtype: torch.dtype) -> Callable[[], Any]:
    """A float32 model's first output for `example`, compiled for that one shape and for low latency."""
    with mock.patch.dict(os.environ, CI="true"):  # or it sends usage reports, from its import on
        openvino = pytest.importorskip("openvino")
        converted = openvino.convert_model(model, example_input=example, input=list(example.shape))
    core = openvino.Core()
    narrow = dtype == torch.bfloat16 and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if narrow else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # so that it has as many threads as torch
    }
    compiled = core.compile_model(converted, "CPU", settings)
    return lambda: torch.from_numpy(compiled(example.numpy())[0])
