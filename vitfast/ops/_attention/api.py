"""Flash-style attention, dense and packed."""

from collections.abc import Callable

import torch
from torch import Tensor

from vitfast.ops._attention import op, reference
from vitfast.ops._attention.problem import Attention
from vitfast.ops._backends import choose
from vitfast.ops._checks import (
    FLOATS,
    autocast,
    check_flag,
    check_number,
    check_operand,
    check_optional,
    check_tensor,
    needs_cast,
    needs_grad,
)
from vitfast.ops._dropout import draw_seed
from vitfast.ops._signatures import per_signature

MAX_GPU_HEAD_WIDTH = 128
MAX_WINDOW = 2**30  # kernels add it to a position, in 32 bits

Settings = tuple[float, bool, float, int | None]  # dropout_p, causal, scale and window
CheckedCall = Callable[..., Tensor]  # of q, k, v, the mask, the bias, and for packed tokens both offsets


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """softmax(scale * q k^T + attn_mask) v, with the arguments of `scaled_dot_product_attention`.

    Args:
        q: (B,H,queries,D), with any strides.
        k: (B,H,keys,D), with any strides. It may have fewer heads, each for a run of those of `q`.
        v: as `k`.
        attn_mask: broadcasts to (B,H,queries,keys). Boolean (True lets a query see a key) or added to the
            scores. A query that sees no key gives zeros, and a key that no query sees may hold NaN.
        dropout_p: the share of weights to drop. The seed comes from torch's generator.
        is_causal: query i sees keys 0 to i. It may be combined with a mask.
        scale: 1 / sqrt(D) by default.
        window: query i sees keys i - window to i + window. The others cost nothing.
        bias: (1,H,queries,keys), added to the scores beside the mask. It may be learned.

    Returns:
        (B,H,queries,D).
    """
    call = _checked_dense(q, k, v, attn_mask, bias, dropout_p, is_causal, scale, window)
    return call(q, k, v, attn_mask, bias)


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
    *,
    window: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`attention` over sequences that lie end to end, with no padding.

    Args:
        q: (query tokens,H,D).
        k: (key tokens,H,D). It may have fewer heads, each for a run of those of `q`.
        v: as `k`.
        q_offsets: integers (sequences + 1), rising from 0 to the number of tokens. Sequence i is
            `q[q_offsets[i]:q_offsets[i + 1]]`, and may be empty.
        k_offsets: the same for `k` and `v`; `q_offsets` by default.
        attn_mask: broadcasts to (sequences,H,most queries,most keys), indexed by position in the sequence.
        dropout_p: the share of weights to drop.
        is_causal: query i of a sequence sees its keys 0 to i.
        scale: 1 / sqrt(D) by default.
        window: query i of a sequence sees its keys i - window to i + window.
        bias: (1,H,most queries,most keys), added to every sequence's scores. It may be learned.

    Returns:
        (query tokens,H,D).
    """
    call = _checked_packed(
        q, k, v, q_offsets, k_offsets, attn_mask, bias, dropout_p, is_causal, scale, window
    )
    q_offsets = _as_int32(q_offsets)
    return call(q, k, v, attn_mask, bias, q_offsets, q_offsets if k_offsets is None else _as_int32(k_offsets))


def attention_with_weights(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    scale: float,
    head_mask: Tensor | None,
    *,
    causal: bool = False,
    window: int | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For the options of a model that need the whole matrix of weights, which only the reference builds."""
    _check_dense(q, k, v, attn_mask, bias)
    settings = _checked_settings(q, dropout_p, causal, scale, window)
    mask, seed = _in_four_dimensions(attn_mask), draw_seed(dropout_p, q.device)
    problem = Attention(autocast(q), autocast(k), autocast(v), mask, None, None, seed, *settings, bias)
    return reference.attention_with_weights(problem, head_mask)


@per_signature
def _checked_dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    window: int | None,
) -> CheckedCall:
    _check_dense(q, k, v, mask, bias)
    return _checked_call(q, k, v, mask, bias, (), _checked_settings(q, dropout_p, causal, scale, window))


@per_signature
def _checked_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    window: int | None,
) -> CheckedCall:
    check_operand("q", q, ("tokens", "heads", "width"))
    check_operand("k", k, ("tokens", "heads", q.shape[2]), q)
    _check_groups(q, k)
    check_operand("v", v, (*k.shape[:2], "width"), q)
    _check_offsets("q_offsets", q_offsets, "sequences + 1", q)
    if k_offsets is not None:
        _check_offsets("k_offsets", k_offsets, q_offsets.shape[0], k)
    elif k.shape[0] != q.shape[0]:
        raise ValueError(f"k_offsets is needed: q has {q.shape[0]} tokens and k has {k.shape[0]}")
    _check_mask(mask, (q_offsets.shape[0] - 1, q.shape[1], "queries", "keys"), q)
    check_optional("bias", bias, (1, q.shape[1], "queries", "keys"), q)
    settings = _checked_settings(q, dropout_p, causal, scale, window)
    return _checked_call(q, k, v, mask, bias, (q_offsets, k_offsets), settings)


def _checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    offsets: tuple[Tensor | None, ...],
    settings: Settings,
) -> CheckedCall:
    backend = choose("attention", q, obstacle(q, v, mask), (k, v, mask, bias))
    kernel = None if backend == "reference" else op.forward.route(q, k, v, mask, bias, *offsets)
    casts, widens_mask, device = needs_cast(q, k, v), mask is not None and mask.dim() < 4, q.device

    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        q_offsets: Tensor | None = None,
        k_offsets: Tensor | None = None,
    ) -> Tensor:
        if casts:
            q, k, v = autocast(q), autocast(k), autocast(v)
        if widens_mask:
            mask = _in_four_dimensions(mask)
        fields = q, k, v, mask, q_offsets, k_offsets, draw_seed(settings[0], device), *settings, bias
        return reference.attention(Attention(*fields)) if kernel is None else kernel(backend, *fields)[0]

    return run


def obstacle(q: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    """Why no kernel covers a call, if none does."""
    if v.shape[-1] != q.shape[-1]:
        return "no kernel takes values of another width than the keys'"
    if needs_grad(mask):
        return "no kernel gives attn_mask a gradient"
    if q.is_cuda and q.shape[-1] > MAX_GPU_HEAD_WIDTH:
        return f"the GPU kernel takes heads up to {MAX_GPU_HEAD_WIDTH} wide"
    return None


def _check_dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> None:
    check_operand("q", q, ("batch", "heads", "queries", "width"))
    batch, heads, queries, width = q.shape
    check_operand("k", k, (batch, "heads", "keys", width), q)
    _check_groups(q, k)
    check_operand("v", v, (*k.shape[:3], "width"), q)
    _check_mask(mask, (batch, heads, queries, k.shape[2]), q)
    check_optional("bias", bias, (1, heads, queries, k.shape[2]), q)


def _check_groups(q: Tensor, k: Tensor) -> None:
    heads, own = q.shape[1], k.shape[1]
    if own != heads and (not 0 < own < heads or heads % own):
        raise ValueError(f"k has {own} heads, which must divide the {heads} of q")


def _checked_settings(
    q: Tensor, dropout_p: float, is_causal: bool, scale: float | None, window: int | None
) -> Settings:
    if q.shape[-1] == 0:
        raise ValueError("q must have heads at least 1 wide")
    dropout_p = check_number("dropout_p", dropout_p, 0, 1)
    check_flag("is_causal", is_causal)
    scale = q.shape[-1] ** -0.5 if scale is None else check_number("scale", scale)
    if window is not None:
        if isinstance(window, bool) or not isinstance(window, (int, torch.SymInt)):
            raise TypeError(f"window must be an integer or None, not {type(window).__name__}")
        check_number("window", window, 0, MAX_WINDOW)
    return dropout_p, is_causal, scale, window


def _check_offsets(name: str, offsets: Tensor, length: int | str, tokens: Tensor) -> None:
    check_tensor(name, offsets, (length,), (torch.int32, torch.int64), tokens.device)
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} must hold at least its first value, 0")


def _as_int32(offsets: Tensor) -> Tensor:
    if offsets.dtype == torch.int64:
        offsets = offsets.clamp(-1, 2**31 - 1).int()  # a bad offset must not wrap into a good one
    return offsets.contiguous()


def _check_mask(mask: Tensor | None, shape: tuple[int | str, ...], q: Tensor) -> None:
    if mask is None:
        return
    dtypes = (torch.bool, *(FLOATS if q.dtype == torch.float64 else FLOATS[:3]))
    check_tensor("attn_mask", mask, dtypes=dtypes, device=q.device)
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.dim() > 4 or any(
        not isinstance(full, str) and size != 1 and size != full for size, full in pairs
    ):
        raise ValueError(
            f"attn_mask must broadcast to ({', '.join(map(str, shape))}), but has shape {tuple(mask.shape)}"
        )


def _in_four_dimensions(mask: Tensor | None) -> Tensor | None:
    return mask if mask is None or mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]
