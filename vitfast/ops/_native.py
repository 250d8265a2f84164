"""What the calls into the extension share."""

from typing import Any

from torch import Tensor

from vitfast import _C
from vitfast.ops._dropout import keep_scale, threshold


def native_dropout(seed: Tensor | None, p: float) -> Any:
    return _C.Dropout(seed, threshold(p), keep_scale(p))
