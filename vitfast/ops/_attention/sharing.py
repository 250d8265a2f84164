"""What a GPU works out from a mask alone is worked out once, for all the layers that share the mask."""

import operator
from collections.abc import Callable, Hashable

from torch import Tensor

from vitfast.ops._torch_state import is_eager

_KEPT = "_vitfast_kept"


def shared_mask(mask: Tensor) -> Tensor:
    """An alias of `mask`, which the caller promises not to change while the alias lives."""
    if not is_eager():
        return mask
    alias = mask.view_as(mask)
    setattr(alias, _KEPT, {})
    return alias


def once_for_mask(key: Hashable, make: Callable[..., Tensor], mask: Tensor, *others: Tensor | None) -> Tensor:
    """`make(mask, *others)`, which a shared mask keeps under `key` for the next call with those others."""
    if (kept := mask.__dict__.get(_KEPT)) is None:
        return make(mask, *others)
    made, made_from = kept.get(key, (None, ()))
    if made is None or any(map(operator.is_not, others, made_from)):
        made, _ = kept[key] = make(mask, *others), others
    return made
