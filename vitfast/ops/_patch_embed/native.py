"""Patch embedding on the CPU: csrc/cpu/kernels/patch_embed.cpp."""

import torch
from torch import Tensor

from vitfast import _C


def forward(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cls_token: Tensor | None,
    pos_embed: Tensor | None,
    out: Tensor,
) -> None:
    matrix = weight.flatten(1)
    problem = _C.PatchEmbed(images, matrix, *weight.shape[2:])
    _C.patch_embed_forward(problem, bias, cls_token, pos_embed, out, torch.get_num_threads())


def backward(
    images: Tensor,
    weight: Tensor,
    grad_patches: Tensor,
    grad_images: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    matrix, grad_matrix = weight.flatten(1), None if grad_weight is None else grad_weight.flatten(1)
    problem = _C.PatchEmbed(images, matrix, *weight.shape[2:])
    _C.patch_embed_backward(problem, grad_patches, grad_images, grad_matrix, torch.get_num_threads())
