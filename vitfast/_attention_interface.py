"""`attn_implementation="vitfast"`: our attention, for transformers' models that have no adapter."""

from typing import Any

from torch import Tensor

from vitfast import ops

# Keywords with which a model asks for more than SDPA computes.
_FURTHER_TERMS = "position_bias", "softcap", "s_aux", "head_mask"


def register_attention() -> None:
    """Make `attn_implementation="vitfast"` known to transformers, which importing vitfast does not load."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register("vitfast", _attention)
    AttentionMaskInterface.register("vitfast", sdpa_mask)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if given := [name for name in _FURTHER_TERMS if options.get(name) is not None]:
        raise ValueError(
            f"attn_implementation='vitfast' cannot apply {given[0]}, which {type(module).__name__} uses"
        )
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # A mask has the causality in it, and a lone query is the last token, which sees every key.
    is_causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    grouped = query.shape[1] != key.shape[1]
    out = ops.scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, is_causal, scale=scaling, enable_gqa=grouped
    )
    return out.transpose(1, 2).contiguous(), None
