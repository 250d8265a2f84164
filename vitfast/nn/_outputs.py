"""The output classes of transformers."""

import functools
from collections import OrderedDict
from typing import Any

import torch


def model_output(kind: type, *values: object) -> Any:
    """`kind(*values)`, whose own constructor would take a tenth of a small call."""
    if torch.compiler.is_compiling():
        return kind(*values)
    output: Any = OrderedDict.__new__(kind)  # type: ignore[arg-type]
    fields = vars(output)
    fields.update(_blank_fields(kind))
    for name, value in zip(fields, values, strict=False):
        if value is not None:
            fields[name] = value
            OrderedDict.__setitem__(output, name, value)
    return output


@functools.cache
def _blank_fields(kind: type) -> dict[str, None]:
    return vars(kind())
