"""Attention in plain PyTorch."""

import math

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
    rows, mask, bias = _row_numbers(problem.q), problem.broadcast_mask(), problem.bias
    nothing = problem.v[:, :1, :0] + problem.q[:, :, :0, :1] + problem.k[:, :1, :0, :1]
    nothing = nothing if bias is None else nothing + bias[:, :, :0].sum().to(nothing.dtype)
    outputs = [nothing]  # so that there is a result, and gradients, even with no sequence
    for i, (queries, keys) in enumerate(zip(*problem.spans(), strict=True)):
        sequence = problem._replace(
            q=problem.q.narrow(2, queries.start, len(queries)),
            k=problem.k.narrow(2, keys.start, len(keys)),
            v=problem.v.narrow(2, keys.start, len(keys)),
            mask=None if mask is None else mask[i : i + 1, :, : len(queries), : len(keys)],
            bias=None if bias is None else bias[:, :, : len(queries), : len(keys)],
        )
        outputs.append(attention_with_weights(sequence, rows=rows.narrow(2, queries.start, len(queries)))[0])
    return torch.cat(outputs, dim=2)


def _all_sequences_at_once(problem: Attention) -> Tensor:
    """For a tracer, which must not read the offsets: one long sequence under a block-diagonal mask."""
    q, k, v, mask, q_offsets, k_offsets, seed, dropout_p, causal, scale, window, bias = problem
    assert q_offsets is not None
    assert k_offsets is not None
    (q_owners, queries), (k_owners, keys) = _places(q, q_offsets), _places(k, k_offsets)
    q_owners, queries = q_owners[:, None], queries[:, None]
    visible = q_owners == k_owners
    if causal:
        visible = visible & (keys <= queries)
    if window is not None:
        visible = visible & ((keys - queries).abs() <= window)

    def by_token(by_place: Tensor) -> Tensor:
        sequences, _, rows, columns = by_place.shape  # a remainder by a size of 1 broadcasts
        return by_place.movedim(1, 0)[:, q_owners % sequences, queries % rows, keys % columns][None]

    mask = visible[None, None] if mask is None else _within(by_token(mask), visible)
    bias = None if bias is None else by_token(bias)
    whole = Attention(q, k, v, mask, None, None, seed, dropout_p, False, scale, None, bias)
    return attention_with_weights(whole, columns=keys)[0]


def _places(tokens: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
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
    q, k, v, mask = problem.q, problem.k, problem.v, whole_mask(problem)
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    hidden = torch.zeros((q.shape[2], k.shape[2]), dtype=torch.bool, device=q.device)
    if mask is not None:
        hidden = hidden | (~mask if mask.dtype == torch.bool else mask == -math.inf)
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


def whole_mask(problem: Attention) -> Tensor | None:
    """The mask, the bias, causality and the window as one tensor, for sequences of one length."""
    mask, bias, window = problem.mask, problem.bias, problem.window
    if bias is not None:
        mask = bias if mask is None else _within(bias, mask) if mask.dtype == torch.bool else mask + bias
    if window is None and not problem.causal:
        return mask
    shape = 1, 1, problem.q.shape[2], problem.k.shape[2]
    band = torch.ones(shape, dtype=torch.bool, device=problem.q.device)
    band = band.tril(0 if problem.causal or window is None else window)
    band = band if window is None else band.triu(-window)
    return band if mask is None else _within(mask, band)


def _within(mask: Tensor, visible: Tensor) -> Tensor:
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)


def _row_numbers(q: Tensor) -> Tensor:
    batch, heads, queries, _ = q.shape
    return torch.arange(batch * heads * queries, device=q.device).view(batch, heads, queries)
