"""The classes that models pickled whole by earlier releases name, and that now have no other home."""

import importlib
import sys
from typing import Any

from torch import nn

from vitfast.nn import Frozen

for _module in ("vitfast.nn._modules", "vitfast.ops._derived", "vitfast.vit._timm"):
    sys.modules[_module] = sys.modules[__name__]


class FrozenLinear(nn.Linear):
    """Unpickles as a plain linear layer that is marked frozen."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        del state["derived"]
        super().__setstate__(state | {"_frozen": Frozen(None, False, False, ["weight", "bias"])})
        self.__class__ = nn.Linear  # type: ignore[assignment]


class Derived:
    """Was pickled empty, and is dropped on loading."""


def __getattr__(name: str) -> type:
    if name != "VisionTransformer":
        raise AttributeError(name)
    return importlib.import_module("vitfast._families.timm").VisionTransformer  # timm is optional
