"""`attn_implementation="vitfast"`: our attention, for transformers' models that have no adapter.

It takes the place of `"sdpa"`, so it is refused wherever that is.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from vitfast import ops

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NAME = "vitfast"
# Keywords with which a model asks for more than a mask says.
_FURTHER_TERMS = "position_bias", "softcap", "s_aux", "sinks", "head_mask", "block_indices"


@functools.cache
def register_attention() -> None:
    """Make `attn_implementation="vitfast"` known to transformers, which importing vitfast does not load."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)

    # transformers asks a model whether it can take its own back ends, but takes a registered one on trust.
    accept = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(accept)
    def accept_or_refuse(self: PreTrainedModel, *args: object, **options: object) -> str:
        if (name := accept(self, *args, **options)) == _NAME and not _takes_attention_functions(type(self)):
            raise ValueError(
                f"attn_implementation={_NAME!r} cannot serve {type(self).__name__}, which computes attention "
                "in its own way. Leave the keyword out"
            )
        return name

    PreTrainedModel.get_correct_attn_implementation = accept_or_refuse  # type: ignore[method-assign]


def _takes_attention_functions(model: type[PreTrainedModel]) -> bool:
    """Any other would add a boolean mask to its scores, or take the lack of one for no causality."""
    family: type[PreTrainedModel] = next(
        (base for base in model.__mro__ if base.__module__.startswith("transformers.models.")), model
    )
    return model._supports_sdpa and family._can_set_attn_implementation()


def _mask(
    *, q_length: int, device: torch.device | str = "cpu", allow_is_causal_skip: bool = True, **options: object
) -> Tensor | None:
    """SDPA's, with causality written out. A module's `is_causal` does not always say what its mask would."""
    from transformers.masking_utils import sdpa_mask

    ops.give_up_failed_kernels()  # a model makes its mask before its first layer
    skips = allow_is_causal_skip and (q_length == 1 or ops.left_to_torch("attention", torch.device(device)))
    return sdpa_mask(q_length=q_length, device=device, allow_is_causal_skip=skips, **options)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    if given := [name for name in _FURTHER_TERMS if options.get(name) is not None]:
        raise ValueError(
            f"attn_implementation={_NAME!r} cannot apply {given[0]}, which {type(module).__name__} uses"
        )
    if ops.left_to_torch("attention", query.device):
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        settings = dropout, scaling, is_causal
        return sdpa_attention_forward(module, query, key, value, attention_mask, *settings)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # A mask has the causality in it, and a lone query is the last token, which sees every key.
    is_causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    grouped = query.shape[1] != key.shape[1]
    out = ops.scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, is_causal, scale=scaling, enable_gqa=grouped
    )
    return out.transpose(1, 2).contiguous(), None
