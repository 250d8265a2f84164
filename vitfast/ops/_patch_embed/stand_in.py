"""The reference, in the place of a GPU kernel that has failed its proof."""

import functools
from typing import Any

from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._patch_embed import reference


def forward(*tensors: Any) -> None:
    *inputs, out = tensors
    out.copy_(reference.patch_embed(*inputs))


def backward(images: Tensor, weight: Tensor, grad_patches: Tensor, *grads: Tensor | None) -> None:
    project = functools.partial(reference.patch_embed, bias=None, cls_token=None, pos_embed=None)
    _library.write_gradients(grads, project, (images, weight), grad_patches)
