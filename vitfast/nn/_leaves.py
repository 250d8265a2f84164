"""Single modules of embeddings and heads: a kernel where the gate allows, or else a call."""

import torch
from torch import Tensor, nn

from vitfast import ops
from vitfast.nn import _gate as gate
from vitfast.nn._frozen import Stamp, precision_for


def project(module: nn.Module, x: Tensor) -> Tensor:
    """A frozen layer's weight is packed at its first call. Embeddings and heads are never quantized."""
    if (dense := gate.as_dense(module)) is None:
        return module(x)
    weight, frozen = dense.weight, module.__dict__.get("_frozen")
    if frozen is None or not x.is_cpu or ops.interception() or ops.needs_grad(x, *dense):
        return ops.linear(x, *dense)
    precision = precision_for(frozen, x) and "bfloat16"
    source, stamp, packed = frozen.prepared.get(precision, (None, None, None))
    if source is not weight or not stamp.stands():
        stamp, packed = Stamp([weight], copied=True), ops.PackedWeight(weight, precision)
        frozen.prepared = {precision: (weight, stamp, packed)}
    return ops.linear(x, packed, dense.bias)


def normalize(module: nn.Module, x: Tensor) -> Tensor:
    norm = gate.as_norm(module)
    return module(x) if norm is None else ops.add_layer_norm(x, None, *norm)


def embed_patches(
    projection: nn.Module, images: Tensor, cls_token: Tensor | None, positions: Tensor
) -> Tensor:
    """`projection` is a convolution whose stride is its size, unless the user has changed it."""
    if (
        gate.is_plain(projection, nn.Conv2d)
        and projection.stride == projection.kernel_size
        and projection.padding in ((0, 0), "valid")
        and (projection.dilation, projection.groups) == ((1, 1), 1)
    ):
        return ops.patch_embed(images, projection.weight, projection.bias, cls_token, positions)
    tokens = projection(images).flatten(2).transpose(1, 2)
    if cls_token is not None:
        tokens = torch.cat([cls_token.expand(images.shape[0], -1, -1), tokens], dim=1)
    return tokens + positions
