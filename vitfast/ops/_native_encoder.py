"""A whole encoder in one native call, with no gradient: csrc/cpu/engine/encoder.cpp."""

from collections.abc import Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._backends import extension
from vitfast.ops._checks import FLOATS, check_tensor
from vitfast.ops._linear.layout import Operand
from vitfast.ops._linear.packed import PackedWeight
from vitfast.ops._linear.reference import ACTIVATION_CODES
from vitfast.ops._linear.table import torch_is_faster
from vitfast.ops._signatures import signature

_MANY_ROWS = 128
_CPU = torch.device("cpu")


@final
class Dense(NamedTuple):
    weight: Any  # a tensor or a `PackedWeight`
    bias: Tensor | None


@final
class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float


class NativeLayer(NamedTuple):
    """Attention, then the MLP contract(activation(expand(x)) * gate(x)). Each adds to the stream.

    A pre-norm layer normalises each one's input, and a post-norm layer the stream after each.
    """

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
    attention_factor: Tensor | None = None  # a layer scale, on what is added to the stream
    mlp_factor: Tensor | None = None


def may_borrow(tensors: Sequence[Tensor], weights: Sequence[Any]) -> bool:
    """Whether a `NativeEncoder` should read a model's `tensors`, of which it multiplies by `weights`."""
    if signature(*tensors) is None or not all(t.is_cpu and t.dtype in FLOATS[:3] for t in tensors):
        return False
    return all(map(_is_native, weights)) and len({_operand(weight).values.dtype for weight in weights}) == 1


def _is_native(weight: Any) -> bool:
    if isinstance(weight, PackedWeight):
        return weight.is_native
    is_known = weight.is_cpu and weight.numel() > 0 and weight.dtype in (torch.float32, torch.bfloat16)
    return is_known and not torch_is_faster(_MANY_ROWS, weight.numel(), weight.dtype, trains=False)


def _operand(weight: Any) -> Operand:
    return weight.operand if isinstance(weight, PackedWeight) else Operand(weight)


class NativeEncoder:
    """Layers whose weights are in one precision, packed or plain.

    It reads every tensor where it lay at the start, so whoever calls it must know that none has moved.
    Any number of Python threads may call it at once.
    """

    def __init__(self, layers: Sequence[NativeLayer], final_norm: Norm | None) -> None:
        if (native := extension()) is None:
            raise RuntimeError("the native encoder needs vitfast's extension, which does not load")
        if not layers:
            raise ValueError("layers must not be empty")
        self._native: Any = native
        self._borrowed: list[Tensor] = []
        first = layers[0].query.weight
        self._width, self._dtype = first.shape[1], _operand(first).values.dtype
        self._encoder = native.Encoder([self._layer(layer) for layer in layers], self._norm(final_norm))
        self.heads = first.shape[0] // layers[0].head_width, layers[0].head_width  # and their width

    def __call__(
        self,
        tokens: Tensor,
        offsets: Tensor,
        masks: Sequence[Tensor | None] | None = None,
        chosen: tuple[Tensor, Tensor] | None = None,
        rotary: Sequence[tuple[Tensor, Tensor] | None] | None = None,
        cache: tuple[Tensor, Tensor, int] | None = None,
    ) -> Tensor:
        """The last layer's result for each token, or for each chosen one, in the dtype of `tokens`.

        Masks and causality go by a query's place among its sequence's queries, which in the last layer are
        the chosen rows, and by a key's place among its sequence's keys, of which the cached ones come first.

        Args:
            tokens: (T,D), one sequence after another.
            offsets: int32, where each sequence starts, and then T.
            masks: for each layer, bool or additive (sequences, heads, queries, keys); any size may be 1.
            chosen: the int64 indices of the tokens whose results are wanted, and their own offsets.
            rotary: for each layer, the (T, head width) cosines and sines that turn queries and keys.
            cache: keys and values, contiguous float32 (layers, sequences, heads, capacity, head width), and
                how many positions they hold. The tokens' own are stored after those.
        """
        if tokens.dim() != 2 or tokens.shape[1] != self._width or tokens.dtype not in FLOATS[:3]:
            check_tensor("tokens", tokens, ("tokens", self._width), FLOATS[:3])
        rows, row_offsets = chosen or (None, None)
        keys, values, stored = cache or (None, None, 0)
        if rotary:
            rotary = [
                pair and (pair[0].float().contiguous(), pair[1].float().contiguous()) for pair in rotary
            ]
        tables = [table for pair in rotary or () for table in pair or ()]
        for tensor in (tokens, offsets, rows, row_offsets, keys, values, *(masks or ()), *tables):
            if tensor is not None and not tensor.is_cpu:
                raise ValueError(
                    f"the native encoder runs on the CPU, but was given a tensor on {tensor.device}"
                )
        out = _library.empty(((tokens if rows is None else rows).shape[0], self._width), tokens)
        self._native.encode(
            *(self._encoder, tokens, offsets, rows, row_offsets, masks or (), rotary or ()),
            *(keys, values, 0 if keys is None else keys.shape[-2], stored, out, torch.get_num_threads()),
        )
        return out

    def __reduce__(self) -> Any:
        raise TypeError("a NativeEncoder cannot be copied or pickled; make another from its layers")

    def _layer(self, layer: NativeLayer) -> Any:
        width, attended, hidden = self._width, layer.query.weight.shape[0], layer.expand.weight.shape[0]
        if layer.head_width < 1 or attended % layer.head_width:
            raise ValueError(
                f"head_width must divide the queries' {attended} features, not be {layer.head_width}"
            )
        if layer.activation not in ACTIVATION_CODES:
            raise ValueError(f"activation must be one of {tuple(ACTIVATION_CODES)}, not {layer.activation!r}")
        return self._native.Layer(
            *(
                layer.pre_norm,
                layer.head_width,
                layer.scale,
                layer.causal,
                ACTIVATION_CODES[layer.activation],
            ),
            self._norm(layer.attention_norm),
            self._dense("query", layer.query, attended, width),
            self._dense("key", layer.key, attended, width),
            self._dense("value", layer.value, attended, width),
            self._dense("attention_output", layer.attention_output, width, attended, layer.attention_factor),
            self._norm(layer.mlp_norm),
            self._dense("expand", layer.expand, hidden, width),
            layer.gate and self._dense("gate", layer.gate, hidden, width),
            self._dense("contract", layer.contract, width, hidden, layer.mlp_factor),
        )

    def _dense(self, name: str, dense: Dense, features: int, depth: int, factor: Tensor | None = None) -> Any:
        weight = dense.weight
        if weight.shape != (features, depth):
            raise ValueError(f"{name} must have shape {(features, depth)}, not {tuple(weight.shape)}")
        if not _is_native(weight) or _operand(weight).values.dtype != self._dtype:
            raise ValueError(f"{name} must be a weight for the CPU's kernel, in the other weights' precision")
        operand = *map(self._borrow, _operand(weight)[:3]), _operand(weight).is_paired
        bias = self._vector(f"{name}'s bias", dense.bias, features)
        return self._native.Dense(*operand, bias, self._vector("a factor", factor, features), features)

    def _norm(self, norm: Norm | None) -> Any:
        if norm is None:
            return None
        weight = self._vector("a norm's weight", norm.weight, self._width)
        return self._native.Norm(weight, self._vector("a norm's bias", norm.bias, self._width), norm.eps)

    def _vector(self, name: str, values: Tensor | None, size: int) -> Tensor | None:
        if values is not None:
            check_tensor(name, values, (size,), FLOATS[:3], device=_CPU)
        return self._borrow(values)

    def _borrow(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is not None:  # a view of a parameter would keep its old memory after `.to()`
            self._borrowed.append(tensor if tensor._base is None else tensor._base)
        return tensor
