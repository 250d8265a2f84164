"""Attention in plain PyTorch."""

import math

import torch
from torch import Tensor

from vitfast.ops._attention.problem import Attention
from vitfast.ops._dropout import drop


def attention(problem: Attention) -> Tensor:
    if problem.q_offsets is None:
        return attention_with_weights(problem)[0]

    rows, mask = _row_numbers(problem.q), problem.broadcast_mask()
    outputs = [
        problem.v[:, :, :0] + problem.q[:, :, :0, :1] + problem.k[:, :, :0, :1]
    ]  # valid with no sequence
    for i, (queries, keys) in enumerate(zip(*problem.spans(), strict=True)):
        sequence = problem._replace(
            q=problem.q.narrow(2, queries.start, len(queries)),
            k=problem.k.narrow(2, keys.start, len(keys)),
            v=problem.v.narrow(2, keys.start, len(keys)),
            mask=None if mask is None else mask[i : i + 1, :, : len(queries), : len(keys)],
        )
        outputs.append(attention_with_weights(sequence, rows=rows.narrow(2, queries.start, len(queries)))[0])
    return torch.cat(outputs, dim=2)


def attention_with_weights(
    problem: Attention, head_mask: Tensor | None = None, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the (B,H,queries,keys) weights, after dropout and the factor `head_mask`."""
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    hidden = q.new_zeros((q.shape[2], k.shape[2]), dtype=torch.bool)
    if mask is not None:
        hidden = hidden | (~mask if mask.dtype == torch.bool else mask == -math.inf)
        unseen = hidden.all(dim=-2)[..., None]
        k, v = k.masked_fill(unseen, 0), v.masked_fill(unseen, 0)  # a weight of zero would not hide a NaN
    if problem.causal:
        hidden = hidden | torch.ones_like(hidden).triu(1)

    scores = (q * problem.scale) @ k.mT
    if mask is not None and mask.is_floating_point():
        scores = scores + mask
    empty_rows = hidden.all(dim=-1, keepdim=True)
    weights = scores.masked_fill(hidden, -math.inf).masked_fill(empty_rows, 0).softmax(dim=-1)
    weights = weights.masked_fill(empty_rows, 0)
    if problem.seed is not None:
        weights = drop(weights, problem.seed, problem.dropout_p, _row_numbers(q) if rows is None else rows)
    if head_mask is not None:
        weights = weights * head_mask
    weights = weights.to(v.dtype)
    return weights @ v, weights


def _row_numbers(q: Tensor) -> Tensor:
    batch, heads, queries, _ = q.shape
    return torch.arange(batch * heads * queries, device=q.device).view(batch, heads, queries)
