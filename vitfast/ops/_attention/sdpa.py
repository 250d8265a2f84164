"""Attention under the signature of torch's function."""

import math

import torch
from torch import Tensor

from vitfast.ops._attention.api import attention
from vitfast.ops._checks import check_flag, check_tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`attention`, with all of the signature of torch's function of this name.

    Args:
        query: (...,queries,D). The leading dimensions of all four tensors broadcast together.
        key: (...,keys,D).
        value: (...,keys,E).
        attn_mask: boolean (True lets a query see a key), or added to the scores.
        dropout_p: the share of weights to drop.
        is_causal: query i sees keys 0 to i.
        scale: 1 / sqrt(D) by default.
        enable_gqa: groups of query heads share a head of `key` and `value`. Heads are dimension -3.

    Returns:
        (...,queries,E).
    """
    check_flag("enable_gqa", enable_gqa)
    operands = {"query": query, "key": key, "value": value}
    for name, tensor in operands.items():
        check_tensor(name, tensor)
        if tensor.dim() < 2 + enable_gqa:
            raise ValueError(f"{name} must have {2 + enable_gqa} dimensions or more, not {tensor.dim()}")
    own = None  # how many heads `key` and `value` keep, if not one for each of `query`
    if enable_gqa:
        for name in ("key", "value"):
            if (count := operands[name].shape[-3]) == 0 or query.shape[-3] % count:
                raise ValueError(
                    f"with enable_gqa, the {count} heads of {name} must divide the {query.shape[-3]} of query"
                )
        own = math.lcm(key.shape[-3], value.shape[-3])
        key, value = (
            x if x.shape[-3] == own else x.repeat_interleave(own // x.shape[-3], dim=-3) for x in (key, value)
        )
    try:
        shared = [x.shape[:-2] if own is None else (*x.shape[:-3], 1) for x in (key, value)]
        leading = torch.broadcast_shapes(query.shape[:-2], *shared)
    except RuntimeError:
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in operands.items())
        raise ValueError(f"the leading dimensions do not broadcast: {shapes}") from None

    batches, heads = leading[:-1], leading[-1] if leading else 1
    q, k, v = (
        x.expand(*batches, count, -1, -1).reshape(math.prod(batches), count, *x.shape[-2:])
        for x, count in ((query, heads), (key, own or heads), (value, own or heads))
    )
    if isinstance(attn_mask, Tensor) and len(batches) > 1 and attn_mask.dim() > 3:
        attn_mask = attn_mask.expand(*batches, -1, -1, -1).flatten(0, -4)
    out = attention(q, k, v, attn_mask, dropout_p, is_causal, scale)
    return out.reshape(*leading, *out.shape[-2:])
