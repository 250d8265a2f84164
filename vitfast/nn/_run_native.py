"""The runner of a frozen model on a CPU: its weights packed, and every layer in one native call."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vitfast import ops
from vitfast.nn._cache import KeyValueCache
from vitfast.nn._frozen import Stamp
from vitfast.nn._packing import Layout
from vitfast.nn._plan import Layer, Plan, Projection, Rejoin


class PackedPlan:
    """A plan's layers in one precision. `encoder` is None if one has a part that only `run_ops` can run."""

    def __init__(self, plan: Plan, precision: str | None) -> None:
        self.stamp = Stamp(list(tensors_of([plan.lowered, plan.final_norm])))
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.layers = [
                _pack(layer, precision) if type(layer) is Layer else layer for layer in plan.layers
            ]
        self.obstacle = _obstacle(plan, self.layers)
        self.encoder = None
        if self.obstacle is None:
            assert not callable(plan.final_norm)  # a leaf is an obstacle
            self.encoder = ops.NativeEncoder([_native(layer) for layer in self.layers], plan.final_norm)


def packed_plan(plan: Plan, precision: str | None) -> PackedPlan:
    packed = plan.prepared.get(precision)
    if packed is None or not packed.stamp.stands():
        plan.prepared.clear()
        packed = plan.prepared[precision] = PackedPlan(plan, precision)
    return packed


def run_native(packed: Any, tokens: Tensor, layout: Layout, cache: KeyValueCache | None) -> Tensor:
    batch, offsets, chosen_offsets, stored = layout.batch, layout.offsets, layout.chosen_offsets, None
    length = tokens.shape[0] // batch  # if they are padded
    if offsets is None:
        offsets = torch.arange(0, tokens.shape[0] + 1, length, dtype=torch.int32, device="cpu")
        if layout.chosen is not None:
            chosen_offsets = torch.arange(batch + 1, dtype=torch.int32, device="cpu")
    if cache is not None:
        first = packed.layers[0]
        heads = first.qkv[0].weight.shape[0] // first.head_width
        like = tokens.new_empty(0, dtype=torch.float32)
        stored = *cache.room_for(batch, heads, length, first.head_width, like), cache.stored
    chosen = None if layout.chosen is None else (layout.chosen, chosen_offsets)
    rotary = [layout.turns.get(layer.rotary) for layer in packed.layers] if layout.turns else None
    return packed.encoder(tokens, offsets, layout.masks, chosen, rotary, stored)


def tensors_of(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, (tuple, list)):
        for inner in part:
            yield from tensors_of(inner)


def _pack(layer: Layer, precision: str | None) -> Layer:
    """Side-by-side projections come apart, and a layer scale goes into the product before it."""

    def pack(projection: Projection, parts: int = 1, factor: Tensor | None = None) -> tuple[Projection, ...]:
        if type(projection) is not ops.Dense:
            return (projection,)
        weight, bias = projection
        if factor is not None:
            weight, bias = weight * factor[:, None], None if bias is None else bias * factor
        pairs = zip(weight.chunk(parts), [None] * parts if bias is None else bias.chunk(parts), strict=True)
        return tuple(ops.Dense(ops.PackedWeight(weight, precision), bias) for weight, bias in pairs)

    def rejoin(branch: Rejoin) -> Rejoin:
        if type(branch.projection) is not ops.Dense:
            return branch
        return branch._replace(projection=pack(branch.projection, 1, branch.factor)[0], factor=None)

    qkv = tuple(part for joined in layer.qkv for part in pack(joined, 3 // len(layer.qkv)))
    expansion = tuple(part for joined in layer.expansion for part in pack(joined, 1 + layer.halved))
    halved = layer.halved and len(expansion) == 1
    return layer._replace(
        qkv=qkv, attention=rejoin(layer.attention), expansion=expansion, halved=halved, mlp=rejoin(layer.mlp)
    )


def _obstacle(plan: Plan, layers: list[Any]) -> str | None:
    if plan.refused or not layers:
        return "not every layer is fused"
    if plan.leaves:
        return f"a {type(plan.leaves[0]).__name__} must be called"
    if any(layer.attention_dropout or layer.attention.dropout_p or layer.mlp.dropout_p for layer in layers):
        return "dropout is on"
    if not ops.has_kernel("linear", layers[0].qkv[0].weight.operand.values):
        return "the native back end is not in use"
    if not all(dense.weight.is_native for layer in layers for dense in layer.projections()):
        return "the products in this dtype are torch's on this processor"
    return None


def _native(layer: Any) -> ops.NativeLayer:
    query, key, value = layer.qkv
    return ops.NativeLayer(
        pre_norm=layer.pre_norm,
        head_width=layer.head_width,
        scale=layer.scale,
        causal=False,  # it is in the layout's masks
        activation=layer.activation,
        attention_norm=layer.attention.norm,
        query=query,
        key=key,
        value=value,
        attention_output=layer.attention.projection,
        mlp_norm=layer.mlp.norm,
        expand=layer.expansion[0],
        gate=layer.expansion[1] if len(layer.expansion) == 2 else None,
        contract=layer.mlp.projection,
    )
