"""Masked gradient merge, for one tensor and a bool mask."""

import torch
from torch import Tensor

from vitfast.ops._backends import choose
from vitfast.ops._checks import check_tensor
from vitfast.ops._gradient_mask import op, reference


def masked_grad_merge(text_grad: Tensor | None, image_grad: Tensor | None, mask: Tensor) -> Tensor:
    """A new tensor that holds `text_grad` where `mask` is set, and `image_grad` elsewhere.

    It selects and never multiplies, so an infinity or a NaN on the other side cannot reach the result.
    To merge a whole model in place, with one bit per element, use `vitfast.GradientMask`.

    Args:
        text_grad: with any strides, or None for zeros.
        image_grad: of the same shape and dtype, or None for zeros. They cannot both be None.
        mask: bool, of the same shape.
    """
    name, given = ("image_grad", image_grad) if text_grad is None else ("text_grad", text_grad)
    if given is None:
        raise TypeError("text_grad and image_grad cannot both be None")
    check_tensor(name, given)
    if image_grad is not None:
        check_tensor("image_grad", image_grad, given.shape, (given.dtype,), given.device)
    check_tensor("mask", mask, given.shape, (torch.bool,), given.device)
    backend = choose("masked_grad_merge", given, None, (image_grad, mask))
    return (reference.merge if backend == "reference" else op.merge)(text_grad, image_grad, mask)
