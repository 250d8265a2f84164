"""Shorthand for a suite's list of rows."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import pytest
import torch

from benchmarks import machine

F32, BF16 = torch.float32, torch.bfloat16
SHORT_NAMES = {F32: "float32", BF16: "bf16"}


def cpu(*values: object) -> object:
    return pytest.param(*values, marks=pytest.mark.cpu_row)


def gpu(*values: object) -> object:
    return pytest.param(*values, marks=pytest.mark.gpu_row)


def readme(row: Any) -> object:
    """The README shows this row, so a run that is short of time starts with it."""
    return pytest.param(*row.values, marks=[*row.marks, pytest.mark.readme_row])


def skip_emulated_bf16(dtype: torch.dtype, device: str, tiny: bool) -> None:
    if dtype == BF16 and device == "cpu" and not tiny and not machine.has_bf16_instructions():
        pytest.skip("this CPU has no bf16 instructions, so nobody would run the peer in bf16")


def encoder_flops(config: Any, lengths: Iterable[int], training: bool = False) -> float:
    """Of the layers' products, when only the first token's result is read."""
    width, layers = config.hidden_size, config.num_hidden_layers
    dense, keys_and_values = 2 * width * (4 * width + 2 * config.intermediate_size), 4 * width**2
    forward = sum(n * ((layers - 1) * (dense + 4 * n * width) + keys_and_values) for n in lengths)
    return (3 if training else 1) * forward


def whole_flops(config: Any, batch: int, length: int) -> float:
    """Of the layers' products, when every token's result is read."""
    width = config.hidden_size
    return (
        batch
        * length
        * config.num_hidden_layers
        * 2
        * width
        * (4 * width + 2 * config.intermediate_size + 2 * length)
    )


def twin_of(model: torch.nn.Module) -> Any:
    """A copy on the same weights. Not for `freeze`, which must compare shared weights whole at each call."""
    return copy.deepcopy(
        model, {id(weight): torch.nn.Parameter(weight.data) for weight in model.parameters()}
    )


def inference(model: Any, inputs: dict[str, Any]) -> Callable[[], torch.Tensor]:
    """Work that gives the model's first output."""
    return torch.inference_mode()(lambda: model(**inputs)[0])
