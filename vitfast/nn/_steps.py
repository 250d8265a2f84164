"""Each kind of step, for the torch interpreter.

`by_ops` is the definition: it goes through autograd, takes tokens of any shape, and any tracer can follow it.
`forward` and `backward` are the same on bare kernels and rows of tokens, for one node that spans many steps.
All three take from and add to a dict of buffers, or of their gradients.
"""

import sys
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast import ops
from vitfast.nn._cache import Cache
from vitfast.ops import Attention, Buffer, Call, Embed, Norm, Pick, Product, Rotate, Sequences, Step

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64

Buffers = dict[Buffer, Tensor]
Tensors = Sequence[Tensor | None]
Saved = tuple[Tensors, Any]  # what autograd keeps for `backward`, and what it need not: dtypes and sizes
NOTHING: Saved = (), None


@dataclass(slots=True)
class Context:
    """What the steps of one call share."""

    sequences: Sequences
    chosen: Tensor | None = None
    picked: Sequences | None = None  # for queries that are the chosen rows, where that differs
    cast: torch.dtype | None = None  # autocast's
    cache: Cache | None = None
    head_mask: Tensor | None = None
    attentions: list[Tensor] | None = None  # is given each layer's weights
    # What has been chosen for a norm's width, or checked and chosen for attention's shapes and settings.
    kernels: dict[Hashable, str] = field(default_factory=dict)


class TorchStep:
    tensors: Tensors = ()  # its parameters, in the order of the gradients that `backward` returns
    has_backward = True
    is_narrow = False

    def by_ops(self, values: Buffers, context: Context) -> None:
        raise NotImplementedError

    def forward(self, values: Buffers, context: Context, saves: bool) -> Saved:
        raise NotImplementedError

    def backward(
        self, grads: Buffers, context: Context, saved: Saved, wanted: Container[Buffer], needs: Sequence[bool]
    ) -> Tensors:
        """`wanted` are the buffers that need a gradient, and `needs` tells the same of `tensors`."""
        raise NotImplementedError


def torch_step(step: Step, is_narrow: bool) -> TorchStep:
    """`is_narrow` says that only products read the step's first result, so it may have autocast's dtype."""
    if isinstance(step, Product) and (step.gated or step.factor is not None):
        return _ScaledProduct(step)
    return _Norm(step, is_narrow) if isinstance(step, Norm) else _KINDS[type(step)](step)


def _accumulate(grads: Buffers, name: Buffer, grad: Tensor) -> None:
    grads[name] = grads[name] + grad if name in grads else grad


class _Embed(TorchStep):
    has_backward = False

    def __init__(self, step: Embed) -> None:
        self.step, self.tensors = step, step.tables

    def by_ops(self, values: Buffers, context: Context) -> None:
        (out,), ids, tables, padding = self.step
        rows = list(map(F.embedding, [values[name] for name in ids], tables, padding))
        values[out] = sum(rows[1:], rows[0])


class _Call(TorchStep):
    has_backward = False

    def __init__(self, step: Call) -> None:
        self.step = step

    def by_ops(self, values: Buffers, context: Context) -> None:
        outs, xs, function = self.step
        result: Any = function(*[values[x] for x in xs])
        values.update(zip(outs, result if len(outs) > 1 else [result], strict=True))


class _Product(TorchStep):
    """With no gate and no factor, which is all that the kernel has a gradient for."""

    def __init__(self, step: Product) -> None:
        self.step = step
        self.weights: list[Any] = [dense.weight for dense in step.weights]
        self.biases = [dense.bias for dense in step.weights]
        self.has_backward = isinstance(self.weights[0], Tensor)  # packed ones only go through the op
        self.tensors = (*(self.weights if self.has_backward else ()), *self.biases)

    def by_ops(self, values: Buffers, context: Context) -> None:
        _, x, _, activation, _, _, residual = self.step
        tokens = values[x]
        if len(self.weights) > 1 and context.cast is not None:  # once, and not for each weight
            tokens = tokens.to(context.cast)
        pairs = zip(self.weights, self.biases, strict=True)
        results = [ops.model_linear(tokens, weight, bias, activation) for weight, bias in pairs]
        self._write(values, results if residual is None else [results[0] + values[residual]])

    def forward(self, values: Buffers, context: Context, saves: bool) -> Saved:
        _, x, _, activation, _, _, residual = self.step
        tokens, added = values[x], None if residual is None else values[residual]
        dtype = context.cast or tokens.dtype
        results, saved = ops.linear_forward(
            tokens, self.weights, self.biases, activation, added, dtype, saves
        )
        self._write(values, results)
        return ((*self.weights, *saved), tokens.dtype) if saves else NOTHING

    def backward(
        self, grads: Buffers, context: Context, saved: Saved, wanted: Container[Buffer], needs: Sequence[bool]
    ) -> Tensors:
        outs, x, _, activation, _, _, residual = self.step
        count, (tensors, dtype) = len(self.weights), saved
        weights: Any = tensors[:count]
        given = [grads.pop(out) for out in outs]
        if residual is not None and residual in wanted:
            _accumulate(grads, residual, given[0])
        given = [torch.cat(given, 1)] if len(given) > count else given
        dtypes, of_x = (context.cast or dtype, dtype), (grads.get(x), x in wanted)
        grad_x, grad_weights, grad_biases = ops.linear_backward(
            given, tensors[count:], weights, activation, *dtypes, *of_x, needs[:count], needs[count:]
        )
        if grad_x is not None:
            grads[x] = grad_x
        return *grad_weights, *grad_biases

    def _write(self, values: Buffers, results: Sequence[Tensor]) -> None:
        outs = self.step.outs
        for index, out in enumerate(
            results if len(results) == len(outs) else results[0].chunk(len(outs), -1)
        ):
            values[outs[index]] = out


class _ScaledProduct(TorchStep):
    """A plain product, and then its gate, factor and residual on torch's own kernels."""

    def __init__(self, step: Product) -> None:
        self.step = step
        self.product = _Product(Product(("first", "second")[: 1 + step.gated], step.x, step.weights))
        self.has_backward, self.tensors = self.product.has_backward, (*self.product.tensors, step.factor)

    def by_ops(self, values: Buffers, context: Context) -> None:
        self.product.by_ops(values, context)
        self._scale(values)

    def forward(self, values: Buffers, context: Context, saves: bool) -> Saved:
        tensors, dtype = self.product.forward(values, context, saves)
        return (*self._scale(values), *tensors), dtype

    def backward(
        self, grads: Buffers, context: Context, saved: Saved, wanted: Container[Buffer], needs: Sequence[bool]
    ) -> Tensors:
        (out,), _, _, activation, gated, _, residual = self.step
        kept: Any = saved[0]
        (before, activated, second, unscaled, factor), grad = kept[:5], grads.pop(out)
        if residual is not None and residual in wanted:
            _accumulate(grads, residual, grad)
        grad_factor = (grad * unscaled).sum(0) if needs[-1] else None
        grad = (grad if factor is None else grad * factor).to(context.cast or saved[1])
        if gated:
            grads["second"], grad = grad * activated, grad * second
        grads["first"] = grad if activation is None else ops.through_activation(activation, grad, before)
        return *self.product.backward(grads, context, (kept[5:], saved[1]), wanted, needs[:-1]), grad_factor

    def _scale(self, values: Buffers) -> Tensors:
        """Returns what the gradient needs."""
        (out,), _, _, activation, gated, factor, residual = self.step
        before, second = values.pop("first"), values.pop("second", None)
        activated = ops.ACTIVATIONS[activation](before)
        unscaled = activated if second is None else activated * second
        scaled = unscaled if factor is None else unscaled * factor
        values[out] = scaled if residual is None else scaled + values[residual]
        learns_factor = factor is not None and factor.requires_grad
        kept = (before, activation), (activated, gated), (second, gated), (unscaled, learns_factor)
        return *[tensor if is_read else None for tensor, is_read in kept], factor


class _Norm(TorchStep):
    def __init__(self, step: Norm, is_narrow: bool) -> None:
        self.step, self.is_narrow = step, is_narrow
        self.tensors = step.x_bias, step.weight, step.bias

    def by_ops(self, values: Buffers, context: Context) -> None:
        outs, x, width, weight, bias, eps, rms, x_bias, residual, dropout_p = self.step
        tokens = values[x]
        by_head = residual is None and tokens.shape[-1] != width and tokens.shape[-1] % width == 0
        result = ops.add_layer_norm(
            tokens.unflatten(-1, (-1, width)) if by_head else tokens,
            *(None if residual is None else values[residual], weight, bias, eps),
            x_bias=x_bias,
            dropout_p=dropout_p,
            prenorm=len(outs) == 2,
            out_dtype=context.cast if self.is_narrow else None,
            rms=rms,
        )
        values.update(
            zip(outs, result if len(outs) == 2 else [result.flatten(-2) if by_head else result], strict=True)
        )

    def forward(self, values: Buffers, context: Context, saves: bool) -> Saved:
        outs, x, width, weight, bias, eps, rms, x_bias, residual, dropout_p = self.step
        tokens, added = values[x], None if residual is None else values[residual]
        shape = tokens.shape
        if (shape[1] % width) if added is None else (shape[1] != width or added.shape != shape):
            raise ValueError(f"a norm of width {width} cannot take tokens of shape {tuple(shape)}")
        if (backend := context.kernels.get(width)) is None:
            backend = context.kernels[width] = ops.norm_backend(tokens, width)
        rows = tokens if shape[1] == width else tokens.reshape(-1, width)
        dtype = context.cast if self.is_narrow else None
        out, total, saved = ops.norm_forward(
            backend, rows, x_bias, added, weight, bias, eps, rms, dropout_p, dtype, len(outs) == 2, saves
        )
        values[outs[0]] = out if shape[1] == width else out.view(shape)
        if total is not None:
            values[outs[-1]] = total
        return (saved, (tokens.dtype, None if added is None else added.dtype, shape)) if saves else NOTHING

    def backward(
        self, grads: Buffers, context: Context, saved: Saved, wanted: Container[Buffer], needs: Sequence[bool]
    ) -> Tensors:
        outs, x, width, _, _, eps, rms, _, residual, dropout_p = self.step
        tensors, (x_dtype, residual_dtype, shape) = saved
        grad, grad_total = grads.pop(outs[0], None), grads.pop(outs[-1], None)
        if grad is not None and shape[1] != width:
            grad = grad.reshape(-1, width)
        grad_x, grad_residual, *found = ops.norm_backward(
            context.kernels[width],
            grad,
            grad_total,
            tuple(tensors),
            eps,
            rms,
            dropout_p,
            x_dtype,
            residual_dtype,
        )
        if x in wanted:
            _accumulate(grads, x, grad_x if shape[1] == width else grad_x.view(shape))
        if residual is not None and grad_residual is not None and residual in wanted:
            _accumulate(grads, residual, grad_residual)
        return [grad if is_needed else None for grad, is_needed in zip(found, needs, strict=True)]


class _Rotate(TorchStep):
    """In at least float32."""

    def __init__(self, step: Rotate) -> None:
        self.step = step

    def by_ops(self, values: Buffers, context: Context) -> None:
        (out,), x, cos, sin = self.step
        tokens, cosines, sines = values[x], values[cos].unsqueeze(-2), values[sin].unsqueeze(-2)
        heads = tokens.unflatten(-1, (-1, cosines.shape[-1])).to(
            torch.promote_types(tokens.dtype, torch.float32)
        )
        first, second = heads.chunk(2, dim=-1)
        rotated = torch.addcmul(heads * cosines, torch.cat([-second, first], dim=-1), sines)
        values[out] = rotated.to(tokens.dtype).flatten(-2)

    def forward(self, values: Buffers, context: Context, saves: bool) -> Saved:
        self.by_ops(values, context)
        return (values[self.step.cos], values[self.step.sin]), None

    def backward(
        self, grads: Buffers, context: Context, saved: Saved, wanted: Container[Buffer], needs: Sequence[bool]
    ) -> Tensors:
        grad, (cosines, sines) = grads.pop(self.step.outs[0]), (table[:, None] for table in saved[0])  # type: ignore[index]
        heads = grad.unflatten(1, (-1, cosines.shape[-1])).to(torch.promote_types(grad.dtype, torch.float32))
        first, second = (heads * sines).chunk(2, dim=-1)
        back = torch.addcmul(torch.cat([second, -first], dim=-1), heads, cosines)
        _accumulate(grads, self.step.x, back.to(grad.dtype).flatten(1))
        return ()


class _Attention(TorchStep):
    def __init__(self, step: Attention) -> None:
        self.step, self.settings = step, step[4:9]

    def by_ops(self, values: Buffers, context: Context) -> None:
        q, k, v = (values[name].flatten(0, -2) for name in self.step[1:4])
        if context.cache is None and context.attentions is None and context.head_mask is None:
            out = ops.attend(q, k, v, self._sequences(q, k, context), *self.settings)
        else:
            out = self._by_heads(q, k, v, context)
        shape = values[self.step.q].shape
        values[self.step.outs[0]] = out if len(shape) == 2 else out.view(shape)

    def forward(self, values: Buffers, context: Context, saves: bool) -> Saved:
        step, cast = self.step, context.cast
        q, k, v = values[step.q], values[step.k], values[step.v]
        if (dtype := cast or v.dtype) != q.dtype or k.dtype != dtype or v.dtype != dtype:
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        sequences = self._sequences(q, k, context)
        if (kernel := context.kernels.get(key := (q.shape, k.shape, v.shape, self.settings))) is None:
            _check_attention(q, k, v, sequences, step.head_width)
            kernel = ops.attention_kernel(q, step.head_width, sequences, step.causal, step.window)
            context.kernels[key] = kernel
        values[step.outs[0]], saved = ops.attend_forward(kernel, q, k, v, sequences, *self.settings, saves)
        return saved, (kernel, sequences, dtype)

    def backward(
        self, grads: Buffers, context: Context, saved: Saved, wanted: Container[Buffer], needs: Sequence[bool]
    ) -> Tensors:
        grad, (tensors, (kernel, sequences, dtype)) = grads.pop(self.step.outs[0]), saved
        grad = grad if grad.dtype == dtype else grad.to(dtype)
        found = ops.attend_backward(kernel, grad, tuple(tensors), sequences, *self.settings)
        for name, grad in zip(self.step[1:4], found, strict=True):
            _accumulate(grads, name, grad)
        return ()

    def _by_heads(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """For what needs the keys or the weights as whole tensors. Sequences then have one length."""
        _, _, _, _, width, scale, causal, window, dropout_p, slot = self.step
        count, _, _, _, mask, bias = context.sequences
        q, k, v = (x.view(count, x.shape[0] // count, -1, width).transpose(1, 2) for x in (q, k, v))
        if context.cache is not None:
            k, v = context.cache(slot, k, v)
        if (factors := context.head_mask) is None and context.attentions is None:
            out = ops.attend_by_heads(q, k, v, context.sequences, scale, causal, window, dropout_p)
        else:
            if factors is not None:
                factors = (factors[slot] if factors.dim() == 2 else factors)[:, None, None]
            out, weights = ops.attention_with_weights(
                q, k, v, mask, dropout_p, scale, factors, causal=causal, window=window, bias=bias
            )
            if context.attentions is not None:
                context.attentions.append(weights)
        return out.transpose(1, 2).flatten(2).flatten(0, 1)

    def _sequences(self, q: Tensor, k: Tensor, context: Context) -> Sequences:
        return context.sequences if context.picked is None or q.shape[0] == k.shape[0] else context.picked


def _check_attention(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, width: int) -> None:
    """A bare kernel on a GPU trusts its pointers."""
    if k.shape != v.shape or k.shape[1] % width or q.shape[1] % k.shape[1]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"queries, keys and values of shapes {shapes} make no heads of width {width}")
    if sequences.k_offsets is None:
        lengths = [range(n := x.shape[0] // sequences.count, n + 1) for x in (q, k)]
    else:
        lengths = [range(sequences.longest, sys.maxsize)] * 2
    sizes = [sequences.count], [q.shape[1] // width], *lengths
    for name, given in ("attention_mask", sequences.mask), ("the position bias", sequences.bias):
        if given is not None and not all(
            n == 1 or n in full for n, full in zip(given.shape, sizes, strict=True)
        ):
            raise ValueError(
                f"{name} must broadcast to {tuple(full[0] for full in sizes)}, not {tuple(given.shape)}"
            )
        if given is not None:
            ops.check_tensor(name, given, None, (torch.bool, *_FLOATS), q.device)


class _Pick(TorchStep):
    def __init__(self, step: Pick) -> None:
        self.step = step

    def by_ops(self, values: Buffers, context: Context) -> None:
        assert context.chosen is not None
        values[self.step.outs[0]] = values[self.step.x].index_select(0, context.chosen)

    def forward(self, values: Buffers, context: Context, saves: bool) -> Saved:
        self.by_ops(values, context)
        return (), values[self.step.x].shape

    def backward(
        self, grads: Buffers, context: Context, saved: Saved, wanted: Container[Buffer], needs: Sequence[bool]
    ) -> Tensors:
        assert context.chosen is not None
        grad = grads.pop(self.step.outs[0])
        _accumulate(grads, self.step.x, grad.new_zeros(saved[1]).index_copy_(0, context.chosen, grad))
        return ()


_KINDS: dict[type, Any] = {
    Embed: _Embed,
    Call: _Call,
    Product: _Product,
    Rotate: _Rotate,
    Attention: _Attention,
    Pick: _Pick,
}
