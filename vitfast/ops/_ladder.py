"""Dense products stay with torch, except those of a few rows. This picks a route; all agree to rounding."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitfast.ops import _few_rows
from vitfast.ops._backends import wants_reference
from vitfast.ops._checks import autocast_dtype, needs_grad
from vitfast.ops._derived import Derived

# With AVX2, oneDNN beats BLAS up to about this many rows, by 1.5x at a few, and loses by 15% at many.
_MOST_ONEDNN_ROWS = 256
# Without 16-bit instructions, torch's products are 3 to 7x slower; widening pays from about here.
_FEWEST_WIDENED_ROWS = 16


class Spare:
    """Memory for one product after another, when nothing keeps their results. A large CPU tensor that is
    allocated anew in each layer comes from the system page by page, which costs a ViT 4% of its time."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None

    def take(self, shape: tuple[int, int], like: Tensor) -> Tensor:
        if self._memory is None or (self._memory.shape, self._memory.dtype) != (shape, like.dtype):
            self._memory = like.new_empty(shape)
        return self._memory


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gelu: bool = False,
    derived: Derived | None = None,
    spare: Spare | None = None,
) -> Tensor:
    """`F.linear`, then exact GELU if asked.

    Args:
        derived: keeps the weight in the form that its route reads.
        spare: where the result may be put.
    """
    if not is_ordinary(x, weight) or (dtype := autocast_dtype(x)) != autocast_dtype(weight):
        out = F.linear(x, weight, bias)
        return F.gelu(out) if gelu else out

    trains = needs_grad(x, weight, bias)
    derived = None if trains else derived
    rows = x.shape[:-1].numel()
    if not x.is_cpu or dtype == torch.float64 or x.numel() == 0:
        return _blas(x, _cast(weight, dtype, derived), bias, gelu)

    is_small = rows <= _few_rows.MOST_ROWS and dtype == torch.float32
    if is_small and not trains and _few_rows.takes(x, weight, bias):
        return _few_rows.product(x, weight, bias, gelu)
    if not _has_instructions(dtype) and (rows >= _FEWEST_WIDENED_ROWS or derived is not None):
        with torch.autocast("cpu", enabled=False):
            weight, bias = _cast(weight, torch.float32, derived), None if bias is None else bias.float()
            return linear(x.float(), weight, bias, gelu, derived, spare).to(dtype)
    if not trains and _has_instructions(dtype) and _prefers_onednn(rows):
        return _onednn(x.to(dtype), weight, bias, gelu, derived)
    if spare is None or bias is None or trains or torch.is_autocast_enabled("cpu"):
        return _blas(x, _cast(weight, dtype, derived), bias, gelu)
    out = torch.addmm(bias, x.reshape(rows, -1), weight.T, out=spare.take((rows, len(weight)), x))
    return (torch.ops.aten.gelu_(out) if gelu else out).view(*x.shape[:-1], -1)


def is_ordinary(x: Tensor, weight: Tensor) -> bool:
    """False for whatever must see the product itself: a compiler, a tensor subclass, the reference."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or wants_reference():
        return False
    return type(x) is Tensor and type(weight) in (nn.Parameter, Tensor) and weight.layout == torch.strided


def _cast(weight: Tensor, dtype: torch.dtype, derived: Derived | None) -> Tensor:
    if weight.dtype == dtype or (derived is None and autocast_dtype(weight) == dtype):
        return weight  # autocast has a cache of its own, for weights that are being trained
    if derived is None:
        return weight.to(dtype)
    return derived.get((dtype, weight.shape), [weight], lambda: weight.to(dtype))


def _blas(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    out = F.linear(x, weight, bias)
    if not gelu:
        return out
    return F.gelu(out) if out.requires_grad else torch.ops.aten.gelu_(out)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, derived: Derived | None) -> Tensor:
    """The ops that torch.compile itself emits for a CPU: bias and GELU are applied as each tile ends."""
    if x.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return _blas(x, weight, bias, gelu)  # oneDNN's op checks no shapes, and ignores the bias's stride

    def dense(tensor: Tensor) -> Tensor:
        return tensor.to(x.dtype).contiguous()

    def pack() -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(dense(weight))

    operand = (
        dense(weight) if derived is None else derived.get(("packed", x.dtype, weight.shape), [weight], pack)
    )
    bias = None if bias is None else dense(bias)
    if gelu and _capability() == "AVX512":  # the AVX2 form is slower than a pass of its own
        return torch.ops.mkldnn._linear_pointwise(x, operand, bias, "gelu", [], "none")
    out = torch.ops.mkldnn._linear_pointwise(x, operand, bias, "none", [], "")
    return torch.ops.aten.gelu_(out) if gelu else out


def _prefers_onednn(rows: int) -> bool:
    capability = _capability()
    return bool(torch.backends.mkldnn.enabled) and (
        capability == "AVX512" or (capability == "AVX2" and rows <= _MOST_ONEDNN_ROWS)
    )


@functools.cache
def _capability() -> str | None:
    return torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None


@functools.cache
def _has_instructions(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return True
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    if dtype == torch.bfloat16 and is_emulated:  # oneDNN's own answer counts emulation as support
        return False
    query = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, query)()
