"""Attention as an encoder calls it: on rows of tokens, with whichever kernel is never slower than SDPA.

The choice follows from the device, the dtype and the shapes. It never follows from a timing, or from whether
gradients are on, since each kernel draws its own dropout mask from a seed.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._attention import op, reference, torch_kernels
from vitfast.ops._attention.api import MAX_GPU_HEAD_WIDTH, attention, attention_packed
from vitfast.ops._attention.problem import Attention
from vitfast.ops._attention.sharing import shared_mask
from vitfast.ops._backends import choose, left_to_torch
from vitfast.ops._checks import autocast, autocast_dtype, needs_grad
from vitfast.ops._dropout import draw_seed
from vitfast.ops._forcing import requested
from vitfast.ops._torch_state import transform
from vitfast.ops._triton.table import beats_torch

Saved = tuple[Tensor | None, ...]


class Sequences(NamedTuple):
    """How rows divide into sequences, and what their queries see. One serves every layer of a call.

    Masks, biases, causality and windows count a sequence's queries, and its keys, from the first.
    """

    count: int  # type: ignore[assignment]
    q_offsets: Tensor | None  # int32 (count + 1). Both are None if all sequences have one length
    k_offsets: Tensor | None
    longest: int  # the most keys that a sequence has
    mask: Tensor | None = None  # 4-D, bool or additive, broadcasts to (count,H,queries,keys)
    bias: Tensor | None = None  # (1,H,queries,keys), which every sequence adds to its scores


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    head_width: int,
    scale: float,
    causal: bool,
    window: int | None,
    dropout_p: float,
) -> Tensor:
    """Attention within each sequence, under torch's autograd and for any tracer.

    Args:
        q: (query rows, H * head_width), with any strides. The result has its shape.
        k: (key rows, key heads * head_width). Each key head serves a run of the H.
        v: as `k`.
        window: how far to each side a query sees, or None.
    """
    q, k, v = (_heads(x, sequences, head_width) for x in (q, k, v))
    return _rows(attend_by_heads(q, k, v, sequences, scale, causal, window, dropout_p))


def attend_by_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    scale: float,
    causal: bool,
    window: int | None,
    dropout_p: float,
) -> Tensor:
    """`attend` on (sequences,H,length,D), or for packed tokens (rows,H,D)."""
    kernel = _kernel(q, q.shape[-1], sequences, causal, window)
    _, q_offsets, k_offsets, longest, mask, bias = sequences
    if kernel != "ours":
        problem = _problem([*map(autocast, (q, k, v))], sequences, None, scale, causal, window, dropout_p)
        if kernel == "sdpa":
            return torch_kernels.sdpa(problem)
        return torch_kernels.flash_forward(problem, longest)[0]
    if q_offsets is None:
        return attention(q, k, v, mask, dropout_p, causal, scale, window=window, bias=bias)
    settings = dropout_p, causal, scale
    return attention_packed(q, k, v, q_offsets, k_offsets, mask, *settings, window=window, bias=bias)


def attention_kernel(
    like: Tensor, head_width: int, sequences: Sequences, causal: bool, window: int | None
) -> str:
    """For the two halves of `attend`: "sdpa", "flash", or a back end of ours.

    Where SDPA would run the flash kernel they call that themselves, since it has a backward half.
    """
    if (kernel := _kernel(like, head_width, sequences, causal, window)) == "ours":
        return choose("attention", like)
    is_bare = sequences.mask is None and sequences.bias is None and window is None
    if kernel == "sdpa" and is_bare and head_width <= MAX_GPU_HEAD_WIDTH:
        dtype = autocast_dtype(like)
        return (
            "flash"
            if torch_kernels.sdpa_runs_flash(like, dtype, head_width, sequences.longest, causal)
            else kernel
        )
    return kernel


def attend_forward(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    head_width: int,
    scale: float,
    causal: bool,
    window: int | None,
    dropout_p: float,
    saves: bool,
) -> tuple[Tensor, Saved]:
    """`attend` in plain eager execution, with no autograd and no checks, on operands of one dtype.

    If it `saves`, which needs `has_attend_backward`, the second result is for `attend_backward`.
    """
    q, k, v = _quick_heads(kernel, sequences, head_width, q, k, v)
    _, q_offsets, k_offsets, longest, mask, bias = sequences
    seed = draw_seed(dropout_p, q.device) if dropout_p and kernel not in ("sdpa", "flash") else None
    problem = Attention(q, k, v, mask, q_offsets, k_offsets, seed, dropout_p, causal, scale, window, bias)
    results: Saved
    if kernel == "sdpa":
        out, results = torch_kernels.sdpa(problem), ()
    elif kernel == "flash":
        results = torch_kernels.flash_forward(problem, longest)
        out = results[0]
    elif kernel == "reference":
        out, results = reference.attention(problem), (None, None, seed)
    else:
        out, stats = op.run_forward(kernel, problem, saves)
        results = out, stats, seed
    return _rows(out, kernel), (q, k, v, *results) if saves else ()


def attend_backward(
    kernel: str,
    grad: Tensor,
    saved: Saved,
    sequences: Sequences,
    head_width: int,
    scale: float,
    causal: bool,
    window: int | None,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, from that of the result of `attend_forward`, and what it saved."""
    q, k, v, out, stats, *random_state = saved
    assert q is not None and k is not None and v is not None  # noqa: PT018
    seed = None if kernel == "flash" else random_state[0]
    problem = _problem([q, k, v], sequences, seed, scale, causal, window, dropout_p)
    (grad,) = _quick_heads(kernel, sequences, head_width, grad)
    if out is None or stats is None:
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        found = _library.pull_back(lambda *qkv: reference.attention(problem.on(*qkv)), leaves, grad)
        grads = tuple(x for x in found if x is not None)
    elif kernel == "flash":
        state = [x for x in random_state if x is not None]
        grads = torch_kernels.flash_backward(problem, sequences.longest, grad, out, stats, *state)
    else:
        grads = op.run_backward(kernel, problem, out, stats, grad)
    return _rows(grads[0], kernel), _rows(grads[1], kernel), _rows(grads[2], kernel)


def has_attend_backward(
    like: Tensor, head_width: int, sequences: Sequences, causal: bool, window: int | None
) -> bool:
    """False where only `attend` can give gradients: from SDPA, or to a mask or a bias."""
    learns = needs_grad(sequences.mask, sequences.bias)
    return not learns and attention_kernel(like, head_width, sequences, causal, window) != "sdpa"


def attends_packed(like: Tensor, head_width: int) -> bool:
    """False where sequences should stay padded, for SDPA."""
    return requested() is not None or _has_kernel(like, head_width)


def for_all_layers(sequences: Sequences, like: Tensor) -> Sequences:
    """With the work that depends on the mask and the bias alone done once, or kept once it is done."""
    mask, bias = sequences.mask, sequences.bias
    if mask is None and bias is None:
        return sequences
    if sequences.q_offsets is None and left_to_torch("attention", like.device) and not transform():
        return sequences._replace(mask=torch_kernels.ready_mask(mask, bias, autocast_dtype(like)), bias=None)
    mask, bias = (None if x is None else shared_mask(x) for x in (mask, bias))
    return sequences._replace(mask=mask, bias=bias)


def _kernel(
    like: Tensor, width: int, sequences: Sequences, causal: bool, window: int | None
) -> Literal["ours", "sdpa", "flash"]:
    """Ours is the reference too, which draws the same dropout mask."""
    if requested() or like.dtype == torch.float64 or like.is_meta or transform():
        return "ours"
    packed = sequences.q_offsets is not None
    if not _has_kernel(like, width):
        return "ours" if packed else "sdpa"
    if not like.is_cuda or sequences.mask is not None or sequences.bias is not None:
        return "ours"
    dtype = autocast_dtype(like)
    if beats_torch(like.device, dtype, width, sequences.longest, packed):
        return "ours"
    if not packed:
        return "sdpa" if window is None else "ours"
    lined_up = sequences.q_offsets is sequences.k_offsets or (window is None and not causal)
    takes = lined_up and like.shape[0] > 0 and torch_kernels.has_flash(like.device, dtype, width)
    return "flash" if takes else "ours"


def _has_kernel(like: Tensor, width: int) -> bool:
    return not (like.is_cuda and width > MAX_GPU_HEAD_WIDTH) and not left_to_torch("attention", like.device)


def _problem(
    heads: list[Tensor],
    sequences: Sequences,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    window: int | None,
    dropout_p: float,
) -> Attention:
    q, k, v = heads
    _, q_offsets, k_offsets, _, mask, bias = sequences
    return Attention(q, k, v, mask, q_offsets, k_offsets, seed, dropout_p, causal, scale, window, bias)


def _heads(rows: Tensor, sequences: Sequences, width: int) -> Tensor:
    """A view: (rows,H,D) of packed tokens, or else (sequences,H,length,D)."""
    tokens, columns = rows.shape
    if sequences.q_offsets is not None:
        return rows.view(tokens, columns // width, width)
    count = sequences.count
    return rows.view(count, tokens // count if count else 0, columns // width, width).transpose(1, 2)


def _quick_heads(kernel: str, sequences: Sequences, width: int, *tensors: Tensor) -> list[Tensor]:
    """`_heads` in one op each, whose derivative would be slow. The flash kernel takes tokens before heads."""
    count, is_packed, found = sequences.count, sequences.q_offsets is not None, []
    for rows in tensors:
        (tokens, columns), (down, across) = rows.shape, rows.stride()
        heads, length = columns // width, tokens // count if count else 0
        if is_packed:
            view = rows.as_strided((tokens, heads, width), (down, width * across, across))
        elif kernel == "flash":
            view = rows.as_strided(
                (count, length, heads, width), (length * down, down, width * across, across)
            )
        else:
            view = rows.as_strided(
                (count, heads, length, width), (length * down, width * across, down, across)
            )
        found.append(view)
    return found


def _rows(heads: Tensor, kernel: str | None = None) -> Tensor:
    if heads.dim() == 3:
        return heads.flatten(1)
    if kernel == "flash":
        count, length, many, width = heads.shape
        return heads.reshape(count * length, many * width)
    count, many, length, width = heads.shape
    return heads.transpose(1, 2).reshape(count * length, many * width)
