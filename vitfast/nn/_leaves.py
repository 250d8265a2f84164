"""Single modules of embeddings and heads: a kernel where the gate allows, or else a call."""

import torch
from torch import Tensor, nn

from vitfast import ops
from vitfast.nn import _gate as gate
from vitfast.nn._frozen import PackedWeights
from vitfast.ops import Product


def project(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, on a packed copy if it is a frozen linear layer."""
    if (dense := gate.as_dense(module)) is None:
        return module(x)
    if x.is_cpu and not ops.interception() and not ops.needs_grad(x, *dense):  # type: ignore[arg-type]
        dense = pack_projection(module, x) or dense
    return ops.linear(x, *dense)


def pack_projection(module: nn.Module, like: Tensor) -> ops.Dense | None:
    """A frozen linear layer's current copy. Embeddings and heads are never quantized."""
    dense, frozen = gate.as_dense(module), module.__dict__.get("_frozen")
    if dense is None or frozen is None or not like.is_cpu:
        return None
    precision = "bfloat16" if frozen.precision == "int8" else frozen.precision_for(like)
    product = Product(("out",), "x", (dense,))
    packed = frozen.prepared.get(id(dense.weight))
    if packed is None or not packed.serve(precision):
        packed = PackedWeights([product], precision)
        frozen.prepared = {id(dense.weight): packed}
    return packed.in_place_of(product).weights[0]


def normalize(module: nn.Module, x: Tensor) -> Tensor:
    norm = gate.as_norm(module)
    return (
        module(x)
        if norm is None
        else ops.add_layer_norm(x, None, norm.weight, norm.bias, norm.eps, rms=norm.rms)
    )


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
