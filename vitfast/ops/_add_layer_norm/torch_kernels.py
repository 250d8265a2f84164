"""torch's own dropout and norms, for a device that has no kernel of ours.

The reference hashes its dropout mask, in about 40 launches.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._add_layer_norm.problem import AddLayerNorm, sum_dtype


def add_layer_norm(problem: AddLayerNorm) -> tuple[Tensor, Tensor]:
    """The normalised sum, and the sum. It draws its own dropout."""
    x, x_bias, residual, weight, bias, _, dropout_p, eps, out_dtype, rms = problem
    total = F.dropout(x if x_bias is None else x + x_bias, dropout_p)
    wide = total = (total if residual is None else total + residual).to(sum_dtype(x, residual))
    if any(parameter is not None and parameter.dtype != total.dtype for parameter in (weight, bias)):
        wide = total.to(torch.promote_types(total.dtype, torch.float32))
        weight, bias = (
            None if parameter is None else parameter.to(wide.dtype) for parameter in (weight, bias)
        )
    if not rms:
        return F.layer_norm(wide, x.shape[1:], weight, bias, eps).to(out_dtype), total
    out = F.rms_norm(wide, x.shape[1:], weight, eps)
    return (out if bias is None else out + bias).to(out_dtype), total
