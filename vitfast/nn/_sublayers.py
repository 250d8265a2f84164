"""The steps of a layer: a kernel where the modules are plain, and the modules themselves where not."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from vitfast import ops
from vitfast.nn._blocks import Branch
from vitfast.nn._modules import FrozenLinear, is_exact_gelu, is_plain
from vitfast.ops import needs_grad
from vitfast.ops._ladder import Spare, is_ordinary, linear


def project(module: nn.Module, x: Tensor) -> Tensor:
    return _linear(module, x, module.bias) if is_plain(module, nn.Linear) else module(x)


def project_qkv(modules: Sequence[Any], x: Tensor, queries: Tensor) -> Sequence[Tensor]:
    """Q of `queries`, and K and V of `x`. A frozen model keeps the three weights joined, for one product."""
    q, k, v = modules
    if queries is x and type(q) is FrozenLinear and all(_is_joinable(module, q, x) for module in modules):
        weights, biases = [m.weight for m in modules], [m.bias for m in modules]
        weight, bias = q.derived.get("qkv", weights + biases, lambda: (torch.cat(weights), torch.cat(biases)))
        return linear(x, weight, bias, derived=q.derived).chunk(3, dim=-1)
    return project(q, queries), project(k, x), project(v, x)


def expand(modules: Sequence[nn.Module], x: Tensor, spare: Spare | None) -> Tensor:
    """The MLP up to its last projection."""
    first, activation, *rest = modules
    if is_plain(first, nn.Linear) and is_exact_gelu(activation):
        x = _linear(first, x, first.bias, gelu=True, spare=spare)
    else:
        x = activation(project(first, x))
    for module in rest:
        x = module(x)
    return x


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
    projection, dropout, _, scaling = branch
    x_bias, dropout_p = None, 0.0
    if _is_fusable(norm) and is_plain(dropout, nn.Dropout) and not scaling:
        dropout_p = dropout.p if dropout.training else 0.0
        if is_plain(projection, nn.Linear):
            x, x_bias = _linear(projection, x, None), projection.bias
        else:
            x = projection(x)
    else:
        x = dropout(project(projection, x))
        for module in scaling:
            x = module(x)

    if not _is_fusable(norm):
        total = x + residual
        normed = None if norm is None else norm(total)
        return total if pre_norm or normed is None else normed, normed
    result = ops.add_layer_norm(
        x,
        residual,
        norm.weight,
        norm.bias,
        norm.eps,
        x_bias=x_bias,
        dropout_p=dropout_p,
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


def _linear(
    module: nn.Linear, x: Tensor, bias: Tensor | None, gelu: bool = False, spare: Spare | None = None
) -> Tensor:
    derived = module.derived if type(module) is FrozenLinear else None
    return linear(x, module.weight, bias, gelu, derived, spare)


def _is_joinable(module: nn.Module, first: nn.Linear, x: Tensor) -> bool:
    if not (is_plain(module, nn.Linear) and is_ordinary(x, module.weight) and module.bias is not None):
        return False
    return module.weight.shape == first.weight.shape and not needs_grad(x, module.weight, module.bias)


def _is_fusable(norm: nn.Module | None) -> TypeGuard[nn.LayerNorm]:
    return is_plain(norm, nn.LayerNorm) and len(norm.normalized_shape) == 1
