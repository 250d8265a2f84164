"""Shorthand for a suite's list of rows."""

import pytest
import torch

F32, BF16 = torch.float32, torch.bfloat16
SHORT_NAMES = {F32: "float32", BF16: "bf16"}


def cpu(*values: object) -> object:
    return pytest.param(*values, marks=pytest.mark.cpu_row)


def gpu(*values: object) -> object:
    return pytest.param(*values, marks=pytest.mark.gpu_row)
