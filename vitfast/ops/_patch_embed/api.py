"""Patch embedding."""

from collections.abc import Callable

from torch import Tensor

from vitfast.ops._backends import choose
from vitfast.ops._checks import autocast, check_operand, check_optional, needs_cast
from vitfast.ops._patch_embed import op, reference
from vitfast.ops._signatures import per_signature


def patch_embed(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    cls_token: Tensor | None = None,
    pos_embed: Tensor | None = None,
) -> Tensor:
    """Cut images into patches, project them, put the class token in front and add positions, in one pass.

    Args:
        images: (B,C,H,W), with any strides. Pixels past the last whole patch are ignored.
        weight: (D,C,patch height,patch width).
        bias: (D).
        cls_token: (1,1,D).
        pos_embed: (1,tokens,D), where tokens counts the class token.

    Returns:
        (B,tokens,D), patches in row-major order.
    """
    return _checked(images, weight, bias, cls_token, pos_embed)(images, weight, bias, cls_token, pos_embed)


@per_signature
def _checked(
    images: Tensor, weight: Tensor, bias: Tensor | None, cls_token: Tensor | None, pos_embed: Tensor | None
) -> Callable[..., Tensor]:
    check_operand("images", images, ("batch", "channels", "height", "width"))
    check_operand("weight", weight, ("features", "channels", "patch height", "patch width"), images)
    if weight.numel() == 0:
        raise ValueError(f"weight must not be empty, but has shape {tuple(weight.shape)}")
    features, channels, patch_height, patch_width = weight.shape
    if images.shape[1] != channels:
        raise ValueError(f"images has {images.shape[1]} channels, but weight has {channels}")
    if images.shape[2] < patch_height or images.shape[3] < patch_width:
        raise ValueError(
            f"images of {images.shape[2]} x {images.shape[3]} are smaller than "
            f"weight's patch of {patch_height} x {patch_width}"
        )
    check_optional("bias", bias, (features,), images)
    check_optional("cls_token", cls_token, (1, 1, features), images)
    check_optional("pos_embed", pos_embed, (1, op.token_count(images, weight, cls_token), features), images)

    others = weight, bias, cls_token, pos_embed
    backend = choose("patch_embed", images, None, others)
    kernel, casts = op.forward.route(images, *others), needs_cast(images, weight)

    def run(images: Tensor, weight: Tensor, *addends: Tensor | None) -> Tensor:
        if casts:
            images, weight = autocast(images), autocast(weight)
        if backend == "reference":
            return reference.patch_embed(images, weight, *addends)
        return kernel(backend, images, weight, *addends)

    return run
