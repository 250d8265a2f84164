"""The reference, in the place of a GPU kernel that has failed its check."""

import functools

from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._patch_embed import reference


def forward(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cls_token: Tensor | None,
    pos_embed: Tensor | None,
    out: Tensor,
) -> None:
    out.copy_(reference.patch_embed(images, weight, bias, cls_token, pos_embed))


def backward(images: Tensor, weight: Tensor, grad_patches: Tensor, *grads: Tensor | None) -> None:
    project = functools.partial(reference.patch_embed, bias=None, cls_token=None, pos_embed=None)
    _library.write_gradients(grads, project, (images, weight), grad_patches)
