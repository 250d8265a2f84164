"""Random programs with their batches, and what a program means, in float64 and a sequence at a time."""

import itertools
import math
import random

import torch
from torch.nn import functional as F
from torchvision.ops import roi_align

import vitfast
from vitfast import ops
from vitfast.ops import steps as s


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def dense(features, depth, precision=None, has_bias=True):
    """A precision that is a dtype gives a plain weight."""
    weight = torch.randn(features, depth) / math.sqrt(depth)
    is_plain = isinstance(precision, torch.dtype)
    weight = weight.to(precision) if is_plain else ops.PackedWeight(weight, precision)
    return s.Dense(weight, torch.randn(features) / 4 if has_bias else None)


def encoder(layers=1, width=64, hidden=200, head_width=32, precision=None, **attention):
    """Post-norm layers from "x0" to "out"."""
    steps = []
    for i in range(layers):
        x, q, k, v, a, b, c, mixed, wide = (f"{name}{i}" for name in (*"xqkvabc", "mixed", "wide"))
        first, second = ((1 + torch.rand(width), torch.randn(width) / 4, 1e-5) for _ in range(2))
        steps += [
            s.Product((q, k, v), x, tuple(dense(width, width, precision) for _ in range(3))),
            s.Attention((mixed,), q, k, v, head_width, head_width**-0.5, slot=i, **attention),
            s.Product((a,), mixed, (dense(width, width, precision),), residual=x),
            s.Norm((b,), a, width, *first),
            s.Product((wide,), b, (dense(hidden, width, precision),), "gelu"),
            s.Product((c,), wide, (dense(width, hidden, precision),), residual=b),
            s.Norm((f"x{i + 1}" if i + 1 < layers else "out",), c, width, *second),
        ]
    return steps


class RandomProgram:
    """Steps that read any earlier buffers, not only those that a transformer's would."""

    def __init__(self, seed, precisions=(None, torch.float32), count=10):
        torch.manual_seed(seed)
        self.random, self.precisions = random.Random(seed), precisions
        self.steps, self.widths, self.picked = [], {}, set()
        lengths = [self.one_of(1, 3, 17, 40, 70) for _ in range(self.one_of(1, 2, 5))]
        self.tokens, offsets, longest = sum(lengths), offsets_of(lengths), max(lengths)
        picks = [
            first + torch.randperm(length)[: self.one_of(1, 9)].sort().values
            for first, length in zip(offsets.tolist(), lengths, strict=False)
        ]
        self.inputs, self.head_width = {}, self.one_of(8, 22, 32)
        self.width = self.head_width * self.one_of(1, 2, 4)
        mask = torch.randn(self.one_of(1, len(lengths)), 1, self.one_of(1, longest), longest)
        self.mask = self.one_of(None, mask, mask > -0.5)
        self.bias = self.one_of(None, None, torch.randn(1, self.width // self.head_width, longest, longest))
        self.one_of(self.embed, lambda: self.input(torch.randn(self.tokens, self.width)))()
        for _ in range(count):
            self.one_of(self.product, self.product, self.norm, self.attention, self.pick)()
        self.result = self.everything()
        chosen = torch.cat(picks), offsets_of(map(len, picks))
        self.batch = s.Batch(self.inputs, len(lengths), offsets, self.mask, self.bias, *chosen)

    def one_of(self, *values):
        return self.random.choice(values)

    def new(self, width, like=None):
        self.widths[name := f"b{len(self.widths)}"] = width
        if like in self.picked:
            self.picked.add(name)
        return name

    def input(self, values):
        self.inputs[name := self.new(values.shape[-1] if values.dim() > 1 else None)] = values
        return name

    def earlier(self, like=None, width=None, picked=None):
        """Mostly a recent one."""
        picked = like in self.picked if like else picked
        names = [name for name, has in self.widths.items() if has and width in (None, has)]
        names = [name for name in names if picked in (None, name in self.picked)]
        return self.one_of(*names, *names[-2:] * len(names)) if names else None

    def vector(self, width):
        values = 1 + torch.randn(2 * width) / 4
        return self.one_of(None, values[:width], values[::2], values[:width].bfloat16())

    def weights(self, widths, x):
        precision, has_bias = self.one_of(*self.precisions), self.one_of(False, True)
        if isinstance(precision, torch.dtype) and len(set(widths)) == 1 and self.one_of(False, True):
            widths = [sum(widths)]
        return tuple(dense(width, self.widths[x], precision, has_bias) for width in widths)

    def embed(self):
        tables = tuple(torch.randn(self.width, rows).T for rows in (11, 2, 5)[: self.one_of(1, 3)])
        ids = tuple(self.input(torch.randint(len(table), (self.tokens,))) for table in tables)
        self.steps.append(s.Embed((self.new(self.width),), ids, tables, (None,) * len(ids)))

    def product(self):
        x, width, gated = (
            self.earlier(),
            self.one_of(self.width, self.width, 33, 96),
            self.one_of(False, True),
        )
        epilogue = self.one_of(None, "gelu", "silu"), gated, self.vector(width)
        residual = self.one_of(None, self.earlier(x, width), self.earlier(x, width))
        weights = self.weights([width] * (1 + gated), x)
        self.steps.append(s.Product((self.new(width, x),), x, weights, *epilogue, residual))

    def norm(self, x=None, width=None):
        x = x or self.earlier()
        adds = (
            (None, None)
            if width
            else (self.vector(self.widths[x]), self.one_of(None, self.earlier(x, self.widths[x])))
        )
        outs = tuple(self.new(self.widths[x], x) for _ in range(1 if width else self.one_of(1, 2)))
        width, rms = width or self.widths[x], self.one_of(False, True)
        self.steps.append(s.Norm(outs, x, width, self.vector(width), self.vector(width), 1e-2, rms, *adds))
        return outs[0]

    def pick(self, x=None):
        x = x or self.earlier(picked=False)
        self.picked.add(out := self.new(self.widths[x]))
        self.steps.append(s.Pick((out,), x))
        return out

    def rotate(self, x):
        angles = torch.randn(self.tokens, self.head_width)
        cos, sin = self.input(angles.cos()), self.input(angles.sin())
        self.steps.append(s.Rotate((out := self.new(self.widths[x]),), x, cos, sin))
        return out

    def attention(self):
        x, keys = self.earlier(picked=False), self.one_of(self.width, self.head_width)
        weights = self.weights([self.width, keys, keys], x)
        q, k, v = outs = self.new(self.width), self.new(keys), self.new(keys)
        self.steps.append(s.Product(outs, x, weights))
        if self.one_of(False, True):
            q, k = self.norm(q, self.head_width), self.norm(k, self.head_width)
        if self.one_of(False, True):
            q, k = self.rotate(q), self.rotate(k)
        placed = self.one_of(False, True), self.one_of(None, 5)
        if self.bias is None and (self.mask is None or self.mask.shape[2] == 1) and self.one_of(False, True):
            q, placed = self.pick(q), (False, None)
        out = self.new(self.width, q)
        self.steps.append(s.Attention((out,), q, k, v, self.head_width, self.head_width**-0.5, *placed))

    def everything(self):
        """A buffer that depends on each that no step reads."""
        read = {name for step in self.steps for name in s.reads(step)}
        ends, total = [name for name, width in self.widths.items() if width and name not in read], None
        picks = any(name in self.picked for name in ends)
        for x in ends:
            x = self.pick(x) if picks and x not in self.picked else x
            self.steps.append(s.Product((out := self.new(20, x),), x, self.weights([20], x), residual=total))
            total = out
        return total


def random_network(seed, precision=None):
    """Convolutions on pictures or on regions: the steps, their result, a batch, and each kernel's weight."""
    torch.manual_seed(seed)
    choice, steps, weights = random.Random(seed).choice, [], {}

    def convolve(x, inputs, outputs, size, stride=1, groups=1, dilation=1, residual=None):
        weight = torch.randn(outputs, inputs // groups, size, size) * (groups / inputs) ** 0.5 / size
        weights[kernel := ops.PackedKernel(weight, groups, precision)] = weight
        window = stride, size // 2 * dilation, dilation
        bias, relu = choice([None, torch.randn(outputs)]), choice([False, True, True])
        steps.append(s.Convolution((f"c{len(steps)}",), x, kernel, bias, *window, residual, relu))
        return steps[-1].outs[0]

    width = choice([3, 8, 70, 136])
    if seed % 2:
        count, corners = choice([1, 5, 40]), torch.rand(40, 2) * 12 - 2
        boxes = torch.cat([torch.randint(2, (40, 1)), corners, corners + torch.rand(40, 2) ** 2 * 20], 1)
        batch = s.Batch({"map": torch.randn(2, 9, 11, width), "boxes": boxes[:count]}, count)
        bins = choice([4, 7]), choice([0, 2]), choice([1, 2])
        steps.append(s.RoiAlign(("x",), "map", "boxes", *bins, torch.randn(width), choice([False, True])))
    else:
        count, grid = choice([1, 2]), (choice([5, 38]), choice([9, 44]))
        batch = s.Batch({"pixels": torch.randn(3, count * math.prod(grid)).T}, count, grid=grid)
        steps.append(s.MaxPool(("x",), convolve("pixels", 3, width, 7, 2), 3, 2, 1))
    x = "x"
    for _ in range(2):
        groups, stride, outputs = choice([1, 2, 3]), choice([1, 2]), choice([width, 50])
        inner, (first, second) = groups * choice([2, 8, 24, 64]), choice([(1, stride), (stride, 1)])
        shortcut = x if (stride, outputs) == (1, width) else convolve(x, width, outputs, 1, stride)
        x = convolve(convolve(x, width, inner, 1, first), inner, inner, 3, second, groups, choice([1, 2]))
        x = convolve(x, inner, inner, 3, groups=groups, residual=x)
        x, width = convolve(x, inner, outputs, 1, residual=shortcut), outputs
    if choice([False, True]):
        steps.append(s.Mean(("mean",), x))
    return steps, steps[-1].outs[0], batch, weights


def network_exactly(steps, result, batch, weights):
    """(pictures, height, width, channels)."""
    inputs = {name: values.double() for name, values in batch.inputs.items()}
    made = {name: x.view(-1, *batch.grid, 3).permute(0, 3, 1, 2) for name, x in inputs.items() if batch.grid}
    for step in steps:
        match step:
            case s.Convolution(_, x, kernel, _, stride, padding, dilation, residual):
                out = F.conv2d(
                    made[x], weights[kernel].double(), None, stride, padding, dilation, kernel.groups
                )
                out = out + made.get(residual, 0)
            case s.RoiAlign(_, cells, boxes, bins, samples, stride):
                out = roi_align(inputs[cells].permute(0, 3, 1, 2), inputs[boxes], bins, 1, samples)
                out = out[:, :, ::stride, ::stride]
            case s.MaxPool(_, x, size, stride, padding):
                out = F.max_pool2d(made[x], size, stride, padding)
            case s.Mean(_, x):
                out = made[x].mean((2, 3), keepdim=True)
        if getattr(step, "bias", None) is not None:
            out = out + step.bias[:, None, None]
        made[step.outs[0]] = out.relu() if getattr(step, "relu", False) else out
    return made[result].permute(0, 2, 3, 1).float()


def exactly(steps, result, batch):
    offsets, results = batch.offsets.tolist(), []
    for i, (first, end) in enumerate(itertools.pairwise(offsets)):
        made = {
            name: x[first:end].double() if x.dim() > 1 else x[first:end] for name, x in batch.inputs.items()
        }
        rows = None if batch.chosen is None else batch.chosen[slice(*batch.chosen_offsets[i : i + 2])] - first
        added = torch.zeros(1, 1, 1).double()
        for term in (
            term[i % len(term), :, : end - first, : end - first] for term in batch[3:5] if term is not None
        ):
            added = added + (torch.where(term, 0, -math.inf) if term.dtype == torch.bool else term)
        with vitfast.backend("reference"):
            for step in steps:
                made |= zip(step.outs, _step_exactly(step, made, rows, added), strict=False)
        results.append(made[result])
    return torch.cat(results).float()


def _or(values, otherwise):
    return otherwise if values is None else values


def _step_exactly(step, made, rows, added):
    match step:
        case s.Embed(_, ids, tables):
            return [sum(table.double()[made[name]] for name, table in zip(ids, tables, strict=True))]
        case s.Pick(_, x):
            return [made[x][rows]]
        case s.Product(outs, x, weights, activation, gated, factor, residual):
            wide = [
                (w.double() if torch.is_tensor(w) else w, _or(bias, torch.zeros(1))) for w, bias in weights
            ]
            parts = [ops.linear(made[x], weight) + bias for weight, bias in wide]
            parts = parts if len(parts) > 1 else parts[0].chunk(len(outs) + gated, 1)
            out = ops.ACTIVATIONS[activation](parts[0]) * (parts[1] if gated else 1) * _or(factor, 1)
            return [out + made.get(residual, 0), *parts[1:]]
        case s.Norm(_, x, width, weight, bias, eps, rms, x_bias, residual):
            total = made[x] + _or(x_bias, 0) + made.get(residual, 0)
            normal = (F.rms_norm if rms else F.layer_norm)(total.unflatten(1, (-1, width)), [width], eps=eps)
            return [(normal * _or(weight, 1) + _or(bias, 0)).flatten(1), total]
        case s.Rotate(_, x, cos, sin):
            heads = made[x].unflatten(1, (-1, made[cos].shape[1]))
            first, second = heads.chunk(2, -1)
            return [
                (heads * made[cos][:, None] + torch.cat([-second, first], -1) * made[sin][:, None]).flatten(1)
            ]
        case s.Attention(_, q, k, v, width, scale, causal, window):
            q, k, v = (made[name].unflatten(1, (-1, width)).transpose(0, 1) for name in (q, k, v))
            k, v = (heads.repeat_interleave(len(q) // len(k), 0) for heads in (k, v))
            ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
            hidden = (ahead > 0) & causal | (ahead.abs() > _or(window, math.inf))
            weights = (q @ k.mT * scale + added).masked_fill(hidden, -math.inf).softmax(-1).nan_to_num()
            return [(weights @ v).transpose(0, 1).flatten(1)]
