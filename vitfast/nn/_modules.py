"""The class that version 0.1's pickles of frozen models name."""

from typing import Any

from torch import nn

from vitfast.nn._frozen import Frozen


class FrozenLinear(nn.Linear):
    """Unpickles as a plain linear layer that is marked frozen."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        del state["derived"]
        super().__setstate__(state | {"_frozen": Frozen(None, False, False, ["weight", "bias"])})
        self.__class__ = nn.Linear  # type: ignore[assignment]
