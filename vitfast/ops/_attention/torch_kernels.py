"""torch's own attention kernels, for the calls that are better left to them.

The flash kernel is reached by its private name, here alone: the public `varlen_attn` has no dropout.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend

from vitfast.ops._attention.problem import UNIT, Attention
from vitfast.ops._attention.reference import whole_mask

_FLASH_FORWARD = getattr(torch.ops.aten, "_flash_attention_forward", None)
_FLASH_BACKWARD = getattr(torch.ops.aten, "_flash_attention_backward", None)
_SDPA_CHOICE = getattr(torch, "_fused_sdp_choice", None)


def sdpa(problem: Attention) -> Tensor:
    """For sequences of one length. It draws its own dropout."""
    q, k, v, mask = problem[:4]
    causal = problem.causal
    if problem.bias is not None or problem.window is not None or (causal and mask is not None):
        mask, causal = whole_mask(problem), False
    if mask is not None and mask.is_floating_point():
        mask = mask.to(q.dtype)
    grouped = k.shape[1] != q.shape[1]
    if grouped and mask is not None:  # no fused kernel of torch's takes both
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
        grouped = False
    return F.scaled_dot_product_attention(
        q, k, v, mask, problem.dropout_p, causal, scale=problem.scale, enable_gqa=grouped
    )


def ready_mask(mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Their sum as SDPA's kernels read it, additive and in aligned rows. It would make that at each call."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0 if bias is None else bias, -math.inf)
    elif bias is not None:
        mask = bias if mask is None else mask + bias
    if mask is None:
        return None
    keys = mask.shape[3]
    return F.pad(mask.to(dtype), (0, -keys % UNIT))[..., :keys]


def has_flash(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    fits = dtype in (torch.float16, torch.bfloat16) and width % 8 == 0
    return fits and torch.backends.cuda.flash_sdp_enabled() and _runs_flash(device)


def sdpa_runs_flash(like: Tensor, dtype: torch.dtype, width: int, length: int, causal: bool) -> bool:
    """Whether SDPA itself would choose the flash kernel for sequences of one length, with no mask."""
    if not (_SDPA_CHOICE and like.is_cuda and has_flash(like.device, dtype, width)):
        return False
    heads = like.new_empty((1, 1, length, width), dtype=dtype)
    return _SDPA_CHOICE(heads, heads, heads, is_causal=causal) == SDPBackend.FLASH_ATTENTION.value


@functools.cache
def _runs_flash(device: torch.device) -> bool:
    built = _FLASH_FORWARD and _FLASH_BACKWARD and torch.backends.cuda.is_flash_attention_available()
    return bool(built) and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def flash_forward(problem: Attention, longest: int) -> tuple[Tensor, ...]:
    """Returns the result, and then what `flash_backward` needs. It has a derivative.

    Heads are (rows,H,D) of packed tokens, or else (sequences,length,H,D).
    It lines a sequence's last query up with its last key, where ours lines up the first. So causality and
    windows may come here only if queries and keys have the same offsets.
    """
    assert _FLASH_FORWARD is not None
    layout, options = _flash_arguments(problem, longest)
    return tuple(_FLASH_FORWARD.default(*problem[:3], *layout, False, **options)[:4])


def flash_backward(
    problem: Attention, longest: int, grad: Tensor, out: Tensor, stats: Tensor, *random_state: Tensor
) -> tuple[Tensor, ...]:
    assert _FLASH_BACKWARD is not None
    layout, options = _flash_arguments(problem, longest)
    return tuple(_FLASH_BACKWARD.default(grad, *problem[:3], out, stats, *layout, *random_state, **options))


def _flash_arguments(problem: Attention, longest: int) -> tuple[tuple[object, ...], dict[str, float | None]]:
    most_queries = longest if problem.q_offsets is problem.k_offsets else problem.q.shape[0]
    most_queries = max(most_queries, 2)  # told of one query at most, it assumes that no sequence is empty
    layout = problem.q_offsets, problem.k_offsets, most_queries, longest, problem.dropout_p, problem.causal
    if (window := problem.window) is None:
        return layout, {"scale": problem.scale}
    return layout, {"scale": problem.scale, "window_size_left": window, "window_size_right": window}
