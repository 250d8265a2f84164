"""The steps of a layer: a kernel where the modules are plain, and the modules themselves where not."""

from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitfast import ops
from vitfast.nn._blocks import Branch
from vitfast.nn._modules import is_plain


def normalize(norm: nn.Module, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    if not _is_fusable(norm):
        return norm(x)
    return ops.add_layer_norm(x, None, norm.weight, norm.bias, norm.eps, out_dtype=out_dtype)


def rejoin(
    branch: Branch,
    x: Tensor,
    residual: Tensor,
    norm: nn.Module | None,
    pre_norm: bool,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Project `x`, drop out, add `residual` and normalise.

    Returns the new residual stream, and its norm for the next branch if there is a `norm`.
    """
    projection, dropout, _ = branch
    if not (_is_fusable(norm) and is_plain(dropout, nn.Dropout)):
        total = dropout(projection(x)) + residual
        if norm is None:
            return total, None
        normed = norm(total)
        return total if pre_norm else normed, normed

    if is_plain(projection, nn.Linear):
        x, x_bias = F.linear(x, projection.weight), projection.bias
    else:
        x, x_bias = projection(x), None
    result = ops.add_layer_norm(
        x,
        residual,
        norm.weight,
        norm.bias,
        norm.eps,
        x_bias=x_bias,
        dropout_p=dropout.p if dropout.training else 0.0,
        prenorm=pre_norm,
        out_dtype=out_dtype if pre_norm else None,
    )
    return (result[1], result[0]) if pre_norm else (result, result)


def embed_patches(projection: nn.Module, images: Tensor, cls_token: Tensor, positions: Tensor) -> Tensor:
    """`projection` is a convolution whose stride is its size, unless the user has changed it."""
    if (
        is_plain(projection, nn.Conv2d)
        and projection.stride == projection.kernel_size
        and (projection.padding, projection.dilation, projection.groups) == ((0, 0), (1, 1), 1)
    ):
        return ops.patch_embed(images, projection.weight, projection.bias, cls_token, positions)
    patches = projection(images).flatten(2).transpose(1, 2)
    return torch.cat([cls_token.expand(images.shape[0], -1, -1), patches], dim=1) + positions


def _is_fusable(norm: nn.Module | None) -> TypeGuard[nn.LayerNorm]:
    return is_plain(norm, nn.LayerNorm) and len(norm.normalized_shape) == 1
