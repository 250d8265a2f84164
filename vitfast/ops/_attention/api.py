"""Flash-style attention, dense and packed."""

import torch
from torch import Tensor

from vitfast.ops._attention import op, reference
from vitfast.ops._attention.problem import Attention
from vitfast.ops._backends import choose
from vitfast.ops._checks import FLOATS, check_flag, check_number, check_tensor, product_operand
from vitfast.ops._dropout import draw_seed

MAX_GPU_HEAD_WIDTH = 128


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale * q k^T + attn_mask) v, with the arguments of `scaled_dot_product_attention`.

    Args:
        q: (B,H,queries,D), with any strides.
        k, v: (B,H,keys,D), with any strides.
        attn_mask: broadcasts to (B,H,queries,keys). Boolean (True lets a query see a key) or added to the
            scores. A query that sees no key gives zeros, and a key that no query sees may hold NaN.
        dropout_p: the share of weights to drop. The seed comes from torch's generator.
        is_causal: query i sees keys 0 to i. It may be combined with a mask.
        scale: 1 / sqrt(D) by default.

    Returns:
        (B,H,queries,D).
    """
    return _run(_dense_problem(q, k, v, attn_mask, dropout_p, is_causal, scale))


def attention_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`attention` over sequences that lie end to end, with no padding.

    Args:
        q: (query tokens,H,D).
        k, v: (key tokens,H,D).
        q_offsets: integers (sequences + 1), rising from 0 to the number of tokens. Sequence i is
            `q[q_offsets[i]:q_offsets[i + 1]]`, and may be empty.
        k_offsets: the same for `k` and `v`; `q_offsets` by default.
        attn_mask: broadcasts to (sequences,H,most queries,most keys), indexed by position in the sequence.

    Returns:
        (query tokens,H,D).
    """
    q = product_operand("q", q, ("tokens", "heads", "width"))
    k = product_operand("k", k, ("tokens", *q.shape[1:]), q)
    v = product_operand("v", v, (*k.shape[:2], "width"), q)
    q_offsets = _checked_offsets("q_offsets", q_offsets, "sequences + 1", q)
    if k_offsets is not None:
        k_offsets = _checked_offsets("k_offsets", k_offsets, q_offsets.shape[0], k)
    elif k.shape[0] == q.shape[0]:
        k_offsets = q_offsets
    else:
        raise ValueError(f"k_offsets is needed: q has {q.shape[0]} tokens and k has {k.shape[0]}")

    mask = _checked_mask(attn_mask, (q_offsets.shape[0] - 1, q.shape[1], "queries", "keys"), q)
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    problem = Attention(q, k, v, mask, q_offsets, k_offsets, *_settings(q, dropout_p, is_causal, scale))
    return _run(problem).squeeze(0).transpose(0, 1)


def model_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`attention`, as models call it."""
    return attention(q, k, v, mask, dropout_p, is_causal, scale)


def shared_mask(mask: Tensor) -> Tensor:
    """An alias of `mask`, which the caller promises not to change while the alias lives."""
    return mask.view_as(mask)


def attention_with_weights(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    scale: float,
    head_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """For the options of a model that need the whole matrix of weights, which only the reference builds."""
    return reference.attention_with_weights(
        _dense_problem(q, k, v, attn_mask, dropout_p, False, scale), head_mask
    )


def _dense_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Attention:
    q = product_operand("q", q, ("batch", "heads", "queries", "width"))
    batch, heads, queries, width = q.shape
    k = product_operand("k", k, (batch, heads, "keys", width), q)
    v = product_operand("v", v, (batch, heads, k.shape[2], "width"), q)
    mask = _checked_mask(attn_mask, (batch, heads, queries, k.shape[2]), q)
    return Attention(q, k, v, mask, None, None, *_settings(q, dropout_p, is_causal, scale))


def _run(problem: Attention) -> Tensor:
    backend = choose("attention", problem.q, _obstacle(problem))
    return reference.attention(problem) if backend == "reference" else op.forward(backend, *problem)[0]


def _obstacle(problem: Attention) -> str | None:
    if problem.v.shape[3] != problem.q.shape[3]:
        return "no kernel takes values of another width than the keys'"
    if problem.mask is not None and problem.mask.requires_grad and torch.is_grad_enabled():
        return "no kernel gives attn_mask a gradient"
    if problem.q.is_cuda and problem.q.shape[3] > MAX_GPU_HEAD_WIDTH:
        return f"the GPU kernel takes heads up to {MAX_GPU_HEAD_WIDTH} wide"
    return None


def _settings(
    q: Tensor, dropout_p: float, is_causal: bool, scale: float | None
) -> tuple[Tensor | None, float, bool, float]:
    if q.shape[3] == 0:
        raise ValueError("q must have heads at least 1 wide")
    dropout_p = check_number("dropout_p", dropout_p, 0, 1)
    check_flag("is_causal", is_causal)
    scale = q.shape[3] ** -0.5 if scale is None else check_number("scale", scale)
    return draw_seed(dropout_p, q.device), dropout_p, is_causal, scale


def _checked_offsets(name: str, offsets: Tensor, length: int | str, tokens: Tensor) -> Tensor:
    check_tensor(name, offsets, (length,), (torch.int32, torch.int64), tokens.device)
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} must hold at least its first value, 0")
    if offsets.dtype == torch.int64:
        offsets = offsets.clamp(-1, 2**31 - 1).int()  # a bad offset must not wrap into a good one
    return offsets.contiguous()


def _checked_mask(mask: Tensor | None, shape: tuple[int | str, ...], q: Tensor) -> Tensor | None:
    if mask is None:
        return None
    dtypes = (torch.bool, *(FLOATS if q.dtype == torch.float64 else FLOATS[:3]))
    check_tensor("attn_mask", mask, dtypes=dtypes, device=q.device)
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.dim() > 4 or any(
        not isinstance(full, str) and size != 1 and size != full for size, full in pairs
    ):
        raise ValueError(
            f"attn_mask must broadcast to ({', '.join(map(str, shape))}), but has shape {tuple(mask.shape)}"
        )
    return mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]
