"""The runner of inference on a CPU: every layer in one native call.

A frozen model's weights are packed for it. Any other model's are read where they lie, so that nothing derived
from them is kept.
"""

from typing import Any

import torch
from torch import Tensor

from vitfast import ops
from vitfast.nn._cache import KeyValueCache
from vitfast.nn._frozen import Stamp
from vitfast.nn._packing import Layout
from vitfast.nn._plan import Layer, Plan, Projection, Rejoin, name_of

# With more, Python's share of the time is slight, and an op lays a plain weight out once for all the rows.
MOST_UNFROZEN_TOKENS = 256


class NativePlan:
    """A plan in one precision. `encoder` is None if a layer has a part that only `run_ops` can run."""

    def __init__(self, plan: Plan, precision: str | None) -> None:
        packs = plan.frozen is not None
        self.stamp = Stamp(plan.tensors, copied=packs)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            layers = [
                _apart(layer, packs, precision) if type(layer) is Layer else layer for layer in plan.layers
            ]
        self.packed_layers = layers if packs else []  # views would keep a model's old memory after `.to()`
        self.obstacle = _obstacle(plan, layers)
        self.encoder = None
        if self.obstacle is None:
            assert not callable(plan.final_norm)  # a leaf is an obstacle
            self.encoder = ops.NativeEncoder([_native(layer) for layer in layers], plan.final_norm)


def native_plan(plan: Plan, precision: str | None) -> NativePlan:
    native = plan.prepared.get(precision)
    if native is None or not native.stamp.stands():
        plan.prepared.clear()
        native = plan.prepared[precision] = NativePlan(plan, precision)
    return native


def is_short(plan: Plan, tokens: Tensor) -> bool:
    """Whether a model that is not frozen should take this call natively."""
    if tokens.dim() != 2 or len(tokens) > MOST_UNFROZEN_TOKENS or not plan.tensors:
        return False
    return tokens.dtype == ops.autocast_dtype(tokens) == plan.tensors[0].dtype


def run_native(
    plan: Plan, encoder: ops.NativeEncoder, tokens: Tensor, layout: Layout, cache: KeyValueCache | None
) -> Tensor:
    batch, offsets, chosen_offsets, stored = layout.batch, layout.offsets, layout.chosen_offsets, None
    length = tokens.shape[0] // batch  # if they are padded
    if offsets is None:
        offsets = torch.arange(0, tokens.shape[0] + 1, length, dtype=torch.int32, device="cpu")
        if layout.chosen is not None:
            chosen_offsets = torch.arange(batch + 1, dtype=torch.int32, device="cpu")
    if cache is not None:
        heads, head_width = encoder.heads
        like = tokens.new_empty(0, dtype=torch.float32)
        keys, values = cache.room_for(batch, heads, length, head_width, like)
        stored = keys, values, cache.stored
    chosen = None if layout.chosen is None or chosen_offsets is None else (layout.chosen, chosen_offsets)
    rotary = [layout.turns.get(layer.rotary or "") for layer in plan.lowered] if layout.turns else None
    return encoder(tokens, offsets, layout.masks, chosen, rotary, stored)


def _apart(layer: Layer, packs: bool, precision: str | None) -> Layer:
    """Side-by-side projections come apart."""

    def split(projection: Projection, parts: int = 1) -> tuple[Projection, ...]:
        if type(projection) is not ops.Dense:
            return (projection,)
        weights, bias = projection.weight.chunk(parts), projection.bias
        weights = [ops.PackedWeight(weight, precision) for weight in weights] if packs else weights
        return tuple(map(ops.Dense, weights, [None] * parts if bias is None else bias.chunk(parts)))

    def rejoin(branch: Rejoin) -> Rejoin:
        return branch._replace(projection=split(branch.projection)[0])

    qkv = tuple(part for joined in layer.qkv for part in split(joined, 3 // len(layer.qkv)))
    expansion = tuple(part for joined in layer.expansion for part in split(joined, 1 + layer.halved))
    halved = layer.halved and len(expansion) == 1
    return layer._replace(
        qkv=qkv, attention=rejoin(layer.attention), expansion=expansion, halved=halved, mlp=rejoin(layer.mlp)
    )


def _obstacle(plan: Plan, layers: list[Any]) -> str | None:
    if plan.refused or not layers:
        return "not every layer is fused"
    if plan.leaves:
        return f"{name_of(plan.leaves[0])} must be called"
    if any(layer.attention_dropout or layer.attention.dropout_p or layer.mlp.dropout_p for layer in layers):
        return "dropout is on"
    if not ops.has_kernel("linear", plan.tensors[0]):
        return "the native back end is not in use"
    weights = [dense.weight for layer in layers for dense in layer.projections()]
    if not ops.may_borrow(plan.tensors, weights):
        return "torch multiplies weights of this type on this processor"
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
        attention_factor=layer.attention.factor,
        mlp_factor=layer.mlp.factor,
        mlp_norm=layer.mlp.norm,
        expand=layer.expansion[0],
        gate=layer.expansion[1] if len(layer.expansion) == 2 else None,
        contract=layer.mlp.projection,
    )
