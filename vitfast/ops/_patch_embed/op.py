"""Patch embedding's kernels as torch ops."""

import functools

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._library import Argument, Context
from vitfast.ops._patch_embed import reference
from vitfast.ops._verification import Sample, Trial, like


def token_count(images: Tensor, weight: Tensor, cls_token: Tensor | None) -> int:
    patches = (images.shape[2] // weight.shape[2]) * (images.shape[3] // weight.shape[3])
    return patches if cls_token is None else patches + 1


def _allocate_forward(
    backend: str,
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cls_token: Tensor | None,
    pos_embed: Tensor | None,
) -> Tensor:
    dtype = images.dtype
    for addend in (cls_token, pos_embed):
        dtype = dtype if addend is None else torch.promote_types(dtype, addend.dtype)
    return _library.empty(
        (images.shape[0], token_count(images, weight, cls_token), weight.shape[0]), images, dtype
    )


def _launch_forward(out: Tensor, backend: str, *inputs: Tensor | None) -> None:
    _library.kernels(__package__, backend).forward(*inputs, out)


def _allocate_backward(
    backend: str, images: Tensor, weight: Tensor, grad_patches: Tensor, for_images: bool, for_weight: bool
) -> tuple[Tensor, Tensor]:
    return (
        _library.empty(images.shape if for_images else (0,), images),
        _library.empty(weight.shape if for_weight else (0,), weight),
    )


def _launch_backward(
    grads: tuple[Tensor, Tensor],
    backend: str,
    images: Tensor,
    weight: Tensor,
    grad_patches: Tensor,
    for_images: bool,
    for_weight: bool,
) -> None:
    grad_images, grad_weight = grads
    if images.shape[2] % weight.shape[2] or images.shape[3] % weight.shape[3]:
        grad_images.zero_()  # no patch covers the last pixels
    _library.kernels(__package__, backend).backward(
        images, weight, grad_patches, grad_images if for_images else None, grad_weight if for_weight else None
    )


def _shrunk(images: Tensor, weight: Tensor) -> Sample | None:
    """Two images of 2 x 3 patches."""
    return like(images, 2, images.shape[1], 2 * weight.shape[2], 3 * weight.shape[3])


def _miniature(backend: str, images: Tensor, weight: Tensor, *addends: Tensor | None) -> list[object]:
    bias, cls_token, pos_embed = addends
    positions = like(pos_embed, 1, 6 + (cls_token is not None), len(weight))
    return [backend, _shrunk(images, weight), like(weight), like(bias), like(cls_token), positions]


def _miniature_backward(
    backend: str, images: Tensor, weight: Tensor, grad: Tensor, *wanted: bool
) -> list[object]:
    return [backend, _shrunk(images, weight), like(weight), like(grad, 2, 6, len(weight)), *wanted]


def _weight_shape(backend: str, images: Tensor, weight: Tensor, *_: Argument) -> torch.Size:
    return weight.shape


forward = _library.Op(
    "_patch_embed_forward(str backend, Tensor images, Tensor weight, Tensor? bias, Tensor? cls_token, "
    "Tensor? pos_embed) -> Tensor",
    _allocate_forward,
    _launch_forward,
    trial=Trial(
        "patch_embed", _miniature, _library.on_backend(_launch_forward, "stand_in"), fixed_sizes=_weight_shape
    ),
)
backward = _library.Op(
    "_patch_embed_backward(str backend, Tensor images, Tensor weight, Tensor grad_patches, bool for_images, "
    "bool for_weight) -> (Tensor, Tensor)",
    _allocate_backward,
    _launch_backward,
    trial=Trial(
        "patch_embed",
        _miniature_backward,
        _library.on_backend(_launch_backward, "stand_in"),
        fixed_sizes=_weight_shape,
    ),
)


def _save(ctx: Context, inputs: tuple[Argument, ...], output: Tensor) -> None:
    ctx.backend, images, weight, _, cls_token, _ = inputs
    ctx.first_patch = int(cls_token is not None)
    ctx.save_for_backward(images, weight)


def _gradients(ctx: Context, grad_out: Tensor, by_reference: bool = False) -> tuple[Tensor | None, ...]:
    _, for_images, for_weight, *for_addends = wanted = ctx.needs_input_grad[:6]
    grads: list[Tensor | None] = [None] * 6
    grad_patches = grad_out[:, ctx.first_patch :]
    if by_reference:
        project = functools.partial(reference.patch_embed, bias=None, cls_token=None, pos_embed=None)
        grads[1:3] = _library.pull_back(project, ctx.saved_tensors, grad_patches)
    elif for_images or for_weight:
        grads[1:3] = backward(ctx.backend, *ctx.saved_tensors, grad_patches, for_images, for_weight)
    if any(for_addends):
        per_token = grad_out.sum(0, keepdim=True, dtype=torch.float32)
        grads[3:] = per_token[0, ctx.first_patch :].sum(0), per_token[:, :1].clone(), per_token
    return tuple(grad if needed else None for grad, needed in zip(grads, wanted, strict=True))


_library.differentiate(
    forward, "patch_embed", _save, _gradients, functools.partial(_gradients, by_reference=True)
)
