"""Patch embedding on the GPU: launches the kernels of triton_kernels.py."""

import torch
from torch import Tensor
from triton.runtime import JITFunction

from vitfast.ops import _library
from vitfast.ops._patch_embed.triton_kernels import Shape, patch_forward, patch_grad_images, patch_grad_weight
from vitfast.ops._triton import device
from vitfast.ops._triton.sizes import ceil_div, contiguous, strided
from vitfast.ops._triton.table import ProductTiles, operands_of, precision_of, tiles_for

_WAVES = 2  # programs for each multiprocessor when the weight's gradient is summed in parts


def forward(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cls_token: Tensor | None,
    pos_embed: Tensor | None,
    out: Tensor,
) -> None:
    if _has_channels_inside(images):
        images, weight = _fold_channels(images), _fold_channels(weight)
    (batch, tokens, features), tiles = out.shape, _tiles(patch_forward, images)
    programs = ceil_div(batch * tokens, tiles.rows) * ceil_div(features, tiles.columns)
    tensors = strided(images), *map(contiguous, (weight, bias, cls_token, pos_embed)), out
    _launch(patch_forward, programs, images, weight.shape, tiles, *tensors, batch * tokens, tokens)


def backward(
    images: Tensor,
    weight: Tensor,
    grad_patches: Tensor,
    grad_images: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    grad_patches = grad_patches.to(images.dtype)  # float32 addends widen the result, and so its gradient
    if grad_images is not None:
        _backward_images(weight, grad_patches, grad_images)
    if grad_weight is not None:
        _backward_weight(images, grad_patches, grad_weight)


def _backward_images(weight: Tensor, grad: Tensor, grad_images: Tensor) -> None:
    (batch, patches, features), tiles = grad.shape, _tiles(patch_grad_images, grad)
    programs = ceil_div(batch * patches, tiles.rows) * ceil_div(weight.numel() // features, tiles.columns)
    tensors = strided(grad_images), weight.contiguous(), strided(grad)
    _launch(patch_grad_images, programs, grad_images, weight.shape, tiles, *tensors, batch * patches, patches)


def _backward_weight(images: Tensor, grad: Tensor, grad_weight: Tensor) -> None:
    weight_shape, order = grad_weight.shape, (0, 1, 2, 3)
    if _has_channels_inside(images):
        images, weight_shape = _fold_channels(images), _folded_shape(weight_shape)
        order = 0, 2, 3, 1
    (batch, patches, features), tiles = grad.shape, _tiles(patch_grad_weight, grad)
    count, pixels = batch * patches, grad_weight.numel() // features
    tile_count = ceil_div(features, tiles.rows) * ceil_div(pixels, tiles.columns)
    most_parts = max(1, _WAVES * device.gpu_of(grad.device).multiprocessors // tile_count)
    share = tiles.depth * max(1, ceil_div(count, most_parts * tiles.depth))
    parts = ceil_div(count, share)

    partials = _library.empty((parts, *grad_weight.permute(order).shape), grad, torch.float32)
    arguments = strided(images), strided(grad), partials, share, count, patches
    _launch(patch_grad_weight, parts * tile_count, images, weight_shape, tiles, *arguments)
    grad_weight.permute(order).copy_(partials.sum(0))


def _has_channels_inside(images: Tensor) -> bool:
    return images.shape[1] > 1 and images.stride(1) == 1 and images.stride(3) == images.shape[1]


def _fold_channels(tensor: Tensor) -> Tensor:
    """(N,C,H,W) as (N,1,H,W*C). For channels_last that is a view, in which a patch's rows are whole runs."""
    return tensor.permute(0, 2, 3, 1).reshape(_folded_shape(tensor.shape))


def _folded_shape(shape: torch.Size) -> torch.Size:
    return torch.Size((shape[0], 1, shape[2], shape[3] * shape[1]))


def _tiles(kernel: JITFunction, operand: Tensor) -> ProductTiles:
    return tiles_for(kernel.__name__, operands_of(operand.dtype), device.gpu_of(operand.device).architecture)


def _launch(
    kernel: JITFunction,
    programs: int,
    images: Tensor,
    weight_shape: torch.Size,
    tiles: ProductTiles,
    *arguments: object,
) -> None:
    features, channels, height, width = weight_shape
    shape = Shape(features, channels * height * width, height, width, precision_of(images.dtype))
    across = images.shape[3] // width
    device.gpu_of(images.device).launch(
        kernel, programs, *arguments, across, shape, tiles, warps=tiles.warps, stages=tiles.stages
    )
