"""The places where a kernel can run. One suite is parametrised over them."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import pytest
import torch

import vitfast
from tests.support.interpreter import interpreting
from vitfast import _C

DTYPES = [pytest.param(getattr(torch, name), id=name) for name in ("float32", "bfloat16", "float16")]


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    instruction_set: str | None = None

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    @contextmanager
    def active(self):
        previous = _C.instruction_set()
        _C.use_instruction_set(self.instruction_set or previous)
        try:
            with interpreting() if self.interpreted else nullcontext(), vitfast.backend(self.backend):
                yield
        finally:
            _C.use_instruction_set(previous)

    def randn(self, *shape, dtype=torch.float32, grad=True):
        return torch.randn(shape).to(self.device, dtype).requires_grad_(grad)

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype, device=self.device)


CPU_TARGETS = [
    pytest.param(Target("native", "cpu", name), id=f"native-{name}") for name in _C.instruction_sets()
]
# `make gpu-check` runs what is marked `gpu`. Without a GPU, the same tests run in Triton's interpreter.
if torch.cuda.is_available():
    TRITON_TARGET = pytest.param(Target("triton", "cuda"), id="triton-cuda", marks=pytest.mark.gpu)
else:
    TRITON_TARGET = pytest.param(Target("triton", "cpu"), id="triton-interpreter")
ENCODER_TARGETS = [*CPU_TARGETS, TRITON_TARGET]
MAIN_TARGETS = [CPU_TARGETS[-1], TRITON_TARGET]

# The merge and NMS are native on both devices.
NATIVE_DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NATIVE_TARGETS = [*CPU_TARGETS, pytest.param(Target("native", "cuda"), id="cuda", marks=pytest.mark.gpu)]
EXACT_TARGETS = [pytest.param(Target("reference", "cpu"), id="reference"), *NATIVE_TARGETS]
