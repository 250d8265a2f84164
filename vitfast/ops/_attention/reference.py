"""Attention in plain PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from vitfast.ops._attention.problem import Attention
from vitfast.ops._dropout import drop
from vitfast.ops._torch_state import may_read_values


def attention(problem: Attention) -> Tensor:
    if problem.q_offsets is None:
        return attention_with_weights(problem)[0]
    attend = _each_sequence if may_read_values(problem.q_offsets) else _all_sequences_at_once
    out = attend(problem.batched())
    return out.squeeze(0).transpose(0, 1) if problem.q.dim() == 3 else out


def _each_sequence(problem: Attention) -> Tensor:
    rows, mask = _row_numbers(problem.q), problem.broadcast_mask()
    nothing = problem.v[:, :, :0] + problem.q[:, :, :0, :1] + problem.k[:, :, :0, :1]
    outputs = [nothing]  # so that there is a result, and gradients, even with no sequence
    for i, (queries, keys) in enumerate(zip(*problem.spans(), strict=True)):
        sequence = problem._replace(
            q=problem.q.narrow(2, queries.start, len(queries)),
            k=problem.k.narrow(2, keys.start, len(keys)),
            v=problem.v.narrow(2, keys.start, len(keys)),
            mask=None if mask is None else mask[i : i + 1, :, : len(queries), : len(keys)],
        )
        outputs.append(attention_with_weights(sequence, rows=rows.narrow(2, queries.start, len(queries)))[0])
    return torch.cat(outputs, dim=2)


def _all_sequences_at_once(problem: Attention) -> Tensor:
    """For a tracer, which must not read the offsets: one long sequence under a block-diagonal mask."""
    q, k, v, mask, q_offsets, k_offsets, seed, dropout_p, causal, scale = problem
    (q_owners, queries), (k_owners, keys) = _places(q, q_offsets), _places(k, k_offsets)
    visible = q_owners[:, None] == k_owners
    if causal:
        visible = visible & (keys <= queries[:, None])
    if mask is None:
        mask = visible[None, None]
    else:  # a remainder by a size of 1 broadcasts
        sequences, _, rows, columns = mask.shape
        mask = mask.movedim(1, 0)[:, q_owners[:, None] % sequences, queries[:, None] % rows, keys % columns][
            None
        ]
        mask = mask & visible if mask.dtype == torch.bool else mask.masked_fill(~visible, -math.inf)
    whole = Attention(q, k, v, mask, None, None, seed, dropout_p, False, scale)
    return attention_with_weights(whole, columns=keys)[0]


def _places(tokens: Tensor, offsets: Any) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position there."""
    index = torch.arange(tokens.shape[2], device=tokens.device)
    owners = (index[:, None] >= offsets[1:]).sum(1)
    return owners, index - offsets[owners]


def attention_with_weights(
    problem: Attention,
    head_mask: Tensor | None = None,
    rows: Tensor | None = None,
    columns: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the (B,H,queries,keys) weights, after dropout and the factor `head_mask`.

    `rows` and `columns` number the queries and keys for dropout, where they are not simply counted.
    """
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    hidden = torch.zeros((q.shape[2], k.shape[2]), dtype=torch.bool, device=q.device)
    if problem.causal:
        hidden = (
            torch.arange(k.shape[2], device=q.device) > torch.arange(q.shape[2], device=q.device)[:, None]
        )
    if mask is not None:
        hidden = hidden | (~mask if mask.dtype == torch.bool else mask == -math.inf)
    if mask is not None or problem.causal:
        unseen = hidden.all(dim=-2)[..., None]
        k, v = k.masked_fill(unseen, 0), v.masked_fill(unseen, 0)  # a weight of zero would not hide a NaN

    scores = (q * problem.scale) @ k.mT
    if mask is not None and mask.is_floating_point():
        scores = scores + mask
    empty_rows = hidden.all(dim=-1, keepdim=True)
    weights = scores.masked_fill(hidden, -math.inf).masked_fill(empty_rows, 0).softmax(dim=-1)
    weights = weights.masked_fill(empty_rows, 0)
    if problem.seed is not None:
        rows = _row_numbers(q) if rows is None else rows
        weights = drop(weights, problem.seed, problem.dropout_p, rows, columns)
    if head_mask is not None:
        weights = weights * head_mask
    weights = weights.to(v.dtype)
    return weights @ v, weights


def _row_numbers(q: Tensor) -> Tensor:
    batch, heads, queries, _ = q.shape
    return torch.arange(batch * heads * queries, device=q.device).view(batch, heads, queries)
