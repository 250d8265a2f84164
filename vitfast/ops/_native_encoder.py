"""A whole encoder in one native call."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops._linear.api import linear
from vitfast.ops._linear.packed import PackedWeight


class Dense(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float


class NativeLayer(NamedTuple):
    pre_norm: bool
    head_width: int
    scale: float
    causal: bool
    activation: str
    attention_norm: Norm | None
    query: Dense
    key: Dense
    value: Dense
    attention_output: Dense
    mlp_norm: Norm | None
    expand: Dense
    gate: Dense | None
    contract: Dense


class NativeEncoder:
    def __init__(self, layers: Sequence[NativeLayer], final_norm: Norm | None) -> None:
        self.layers, self.final_norm = layers, final_norm

    def __call__(
        self,
        tokens: Tensor,
        offsets: Tensor,
        masks: Sequence[Tensor | None] | None = None,
        chosen: tuple[Tensor, Tensor] | None = None,
        rotary: Sequence[tuple[Tensor, Tensor] | None] | None = None,
        cache: tuple[Tensor, Tensor, int] | None = None,
    ) -> Tensor:
        def norm(x: Tensor, spec: Norm | None) -> Tensor:
            return x if spec is None else F.layer_norm(x, x.shape[-1:], *spec)

        x, bounds = tokens, offsets.tolist()
        for index, layer in enumerate(self.layers):
            source = norm(x, layer.attention_norm) if layer.pre_norm else x
            q, k, v = (
                linear(source, *dense).unflatten(1, (-1, layer.head_width))
                for dense in (layer.query, layer.key, layer.value)
            )
            if rotary and (angles := rotary[index]):
                cos, sin = (table[:, None] for table in angles)
                q, k = (
                    t * cos + torch.cat([-t.chunk(2, -1)[1], t.chunk(2, -1)[0]], -1) * sin for t in (q, k)
                )
            query_bounds = bounds
            if chosen and index == len(self.layers) - 1:
                q, x, query_bounds = q[chosen[0]], x[chosen[0]], chosen[1].tolist()
            attended = []
            for i in range(len(bounds) - 1):
                queries = q[query_bounds[i] : query_bounds[i + 1]].transpose(0, 1)
                keys, values = (t[bounds[i] : bounds[i + 1]].transpose(0, 1) for t in (k, v))
                if cache:
                    end = cache[2] + keys.shape[1]
                    cache[0][index, i, :, cache[2] : end], cache[1][index, i, :, cache[2] : end] = (
                        keys,
                        values,
                    )
                    keys, values = cache[0][index, i, :, :end], cache[1][index, i, :, :end]
                if (mask := masks[index] if masks else None) is not None:
                    mask = mask[i % len(mask), :, : queries.shape[1], : keys.shape[1]]
                out = F.scaled_dot_product_attention(
                    queries, keys, values, mask, is_causal=layer.causal, scale=layer.scale
                )
                attended.append(out.transpose(0, 1).flatten(1))
            x = linear(torch.cat(attended), *layer.attention_output, residual=x)
            source = norm(x, layer.mlp_norm if layer.pre_norm else layer.attention_norm)
            hidden = linear(source, *layer.expand, activation=layer.activation)
            hidden = hidden if layer.gate is None else hidden * linear(source, *layer.gate)
            x = linear(hidden, *layer.contract, residual=x if layer.pre_norm else source)
            x = x if layer.pre_norm else norm(x, layer.mlp_norm)
        return norm(x, self.final_norm)
