"""Writes what the gate vouches for as steps. Nothing else knows what a transformer layer is.

In pre-norm, each residual sum shares a step with the norm after it. So a layer is given its input already
`normed`, and applies the next layer's norm to its output.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from vitfast import ops
from vitfast.nn import _gate as gate
from vitfast.nn._adapter import Block, Branch, Checkpoint
from vitfast.nn._gate import RefusedLayer
from vitfast.ops import Attention, Buffer, Call, Embed, Pick, Product, Rotate, Step

HIDDEN = "hidden"  # the input of a program that takes no ids
OWN_MASK = "own mask"  # the input that a refused layer takes beside the stream

Picks = Literal["queries", "results"] | None


class Form(NamedTuple):
    """What the programs of one model differ in."""

    takes_ids: bool = False
    picks: Picks = None  # where in its attention the last layer turns to the chosen rows
    separate: bool = False  # each layer takes the stream alone, for a checkpoint or for `hidden_states`
    fuses_norms: bool = True  # whether a norm is one kernel with its sums, so that a bias costs nothing there


class Stage(NamedTuple):
    """The embeddings, one layer, or the final norm."""

    steps: list[Step]
    stream: Buffer  # the residual stream after it
    leaves: list[Callable[..., Any]]  # the modules that it calls
    checkpoint: Checkpoint | None = None


def rotary_inputs(table: str) -> tuple[Buffer, Buffer]:
    return f"cos of {table}", f"sin of {table}"


def lower(
    embeddings: tuple[dict[str, nn.Embedding], list[nn.Module]] | None,
    layers: Sequence[Block | RefusedLayer],
    final_norm: nn.Module | None,
    form: Form,
) -> list[Stage]:
    """A stage for the embeddings, for each layer, and for the final norm. The outer two may be empty."""
    writer = _Writer(form.fuses_norms)
    stream = writer.embed(*embeddings) if embeddings and form.takes_ids else HIDDEN
    stages, normed = [writer.end_stage(stream)], None
    for slot, layer in enumerate(layers):
        if isinstance(layer, RefusedLayer):
            stream, normed = writer.call(layer.module, stream, OWN_MASK), None
            stages.append(writer.end_stage(stream))
            continue
        is_last = slot == len(layers) - 1
        next_norm = None if form.separate else final_norm if is_last else _leading_norm(layers[slot + 1])
        picks = form.picks if is_last else None
        stream, normed = writer.layer(layer, slot, stream, normed, next_norm, picks, keeps_stream=not is_last)
        stages.append(writer.end_stage(stream, layer.checkpoint))
    return [*stages, writer.end_stage(normed or writer.apply(final_norm, stream))]


def _leading_norm(layer: Block | RefusedLayer) -> nn.Module | None:
    return layer.attention.norm if isinstance(layer, Block) and layer.pre_norm else None


class _Writer:
    """Each method appends steps, and returns the buffers that they write."""

    def __init__(self, fuses_norms: bool) -> None:
        self._fuses_norms = fuses_norms
        self._steps: list[Step] = []
        self._leaves: list[Callable[..., Any]] = []
        self._buffers = 0

    def end_stage(self, stream: Buffer, checkpoint: Checkpoint | None = None) -> Stage:
        stage, self._steps, self._leaves = Stage(self._steps, stream, self._leaves, checkpoint), [], []
        return stage

    def embed(self, tables: dict[str, nn.Embedding], after: list[nn.Module]) -> Buffer:
        weights = tuple(table.weight for table in tables.values())
        padding = tuple(table.padding_idx for table in tables.values())
        x = self._write(Embed(self._new("embedded"), tuple(tables), weights, padding))
        return self._apply_all(after, x)

    def layer(
        self,
        block: Block,
        slot: int,
        stream: Buffer,
        normed: Buffer | None,
        next_norm: nn.Module | None,
        picks: Picks,
        keeps_stream: bool,
    ) -> tuple[Buffer, Buffer | None]:
        """The stream, and `next_norm` of it if that can share the last sum's step."""
        x = (normed or self.apply(block.attention.norm, stream)) if block.pre_norm else stream
        mixed = self._attention(block, slot, x, picks)
        stream = self._pick(stream) if picks else stream
        if not block.pre_norm:
            stream = self._add(block.attention, mixed, stream, block.attention.norm)[0]
            return self._add(block.mlp, self._expand(block, stream), stream, block.mlp.norm)[0], None
        normed, stream = self._add(block.attention, mixed, stream, block.mlp.norm, keeps_sum=True)
        next_norm = next_norm if gate.as_norm(next_norm) else None
        normed, stream = self._add(block.mlp, self._expand(block, normed), stream, next_norm, keeps_stream)
        return stream, None if next_norm is None else normed

    def apply(self, module: nn.Module | None, x: Buffer) -> Buffer:
        if module is None or gate.as_dropout(module) == 0:
            return x
        if norm := gate.as_norm(module):
            return self._write(norm._replace(outs=self._new("normed"), x=x))
        if dense := gate.as_dense(module):
            return self._write(Product(self._new("projected"), x, (dense,)))
        return self.call(module, x)

    def call(self, leaf: Callable[..., Any], *xs: Buffer) -> Buffer:
        self._leaves.append(leaf)
        return self._write(Call(self._new("called"), xs, leaf))

    def _attention(self, block: Block, slot: int, x: Buffer, picks: Picks) -> Buffer:
        is_placed = block.causal or block.window is not None or block.rotary is not None
        picks_queries = picks == "queries" and len(block.qkv) == 3 and not is_placed
        if picks_queries:
            (q,) = self._project(block.qkv[:1], self._pick(x), "q")
            k, v = self._project(block.qkv[1:], x, "k", "v")
        else:
            q, k, v = self._project(block.qkv, x, "q", "k", "v")
        if block.qk_norms:
            q, k = self.apply(block.qk_norms[0], q), self.apply(block.qk_norms[1], k)
        if block.rotary is not None:
            q, k = (
                self._write(Rotate(self._new("rotated"), x, *rotary_inputs(block.rotary))) for x in (q, k)
            )
        settings: Any = (
            block.head_width,
            block.scale,
            block.causal,
            block.window,
            block.attention_dropout,
            slot,
        )
        mixed = self._write(Attention(self._new("mixed"), q, k, v, *settings))
        return self._pick(mixed) if picks and not picks_queries else mixed

    def _expand(self, block: Block, x: Buffer) -> Buffer:
        """The MLP up to its last projection."""
        activation, gated = gate.as_activation(block.activation), block.halved or len(block.expansion) == 2
        if activation and (weights := _all_dense(block.expansion)):
            wide = self._write(Product(self._new("wide"), x, weights, activation, gated))
            return self._apply_all(block.inner, wide)
        wide, *factor = self._project(block.expansion, x, *["wide"] * (1 + gated))
        if activation:
            wide = self._write(Call(self._new("activated"), (wide,), ops.ACTIVATIONS[activation]))
        else:
            wide = self.call(block.activation, wide)
        if gated:
            wide = self._write(Call(self._new("gated"), (wide, *factor), torch.mul))
        return self._apply_all(block.inner, wide)

    def _add(
        self,
        branch: Branch,
        x: Buffer,
        stream: Buffer,
        norm_module: nn.Module | None,
        keeps_sum: bool = False,
    ) -> tuple[Buffer, Buffer]:
        """norm(stream + branch(x)), and if it `keeps_sum`, that sum."""
        dense, norm = gate.as_dense(branch.projection), gate.as_norm(norm_module)
        after = [module for module in branch.after if gate.as_dropout(module) != 0]
        dropout_p = (gate.as_dropout(after[0]) if after else None) or 0.0
        dropout, after = (after[:1], after[1:]) if dropout_p else ([], after)
        factor = gate.as_factor(after[0]) if dense and after else None  # it commutes with the dropout
        after = after if factor is None else after[1:]
        if after or not norm:
            dropout_p, after = 0.0, dropout + after

        x_bias, total = None, None
        if not dense:
            x = self.call(branch.projection, x)
        elif not norm and not after:
            x = total = self._write(Product(self._new("stream"), x, (dense,), factor=factor, residual=stream))
        else:
            if factor is None and not after and self._fuses_norms:  # whose backward pass sums this gradient
                dense, x_bias = ops.Dense(dense.weight), dense.bias
            x = self._write(Product(self._new("branch"), x, (dense,), factor=factor))
        x = self._apply_all(after, x)
        if norm:
            outs = self._new("normed", "stream") if keeps_sum else self._new("normed")
            self._write(norm._replace(outs=outs, x=x, x_bias=x_bias, residual=stream, dropout_p=dropout_p))
            return outs[0], outs[-1]
        total = total or self._write(Call(self._new("stream"), (x, stream), torch.add))
        return self.apply(norm_module, total), total

    def _project(self, modules: Sequence[nn.Module], x: Buffer, *names: str) -> tuple[Buffer, ...]:
        """A module for each name, or one that gives them all side by side."""
        outs = self._new(*names)
        if weights := _all_dense(modules):
            self._write(Product(outs, x, weights))
        elif len(modules) == len(names):
            return tuple(self.apply(module, x) for module in modules)
        else:
            cut = functools.partial(torch.chunk, chunks=len(names), dim=-1)
            self._write(Call(outs, (self.call(modules[0], x),), cut))
        return outs

    def _apply_all(self, modules: Sequence[nn.Module], x: Buffer) -> Buffer:
        for module in modules:
            x = self.apply(module, x)
        return x

    def _pick(self, x: Buffer) -> Buffer:
        return self._write(Pick(self._new("picked"), x))

    def _new(self, *names: str) -> Any:
        first, self._buffers = self._buffers, self._buffers + len(names)
        return tuple(f"{name} {first + index}" for index, name in enumerate(names))

    def _write(self, step: Step) -> Buffer:
        self._steps.append(step)
        return step.outs[0]


def _all_dense(modules: Sequence[nn.Module]) -> tuple[ops.Dense, ...] | None:
    weights = [dense for dense in map(gate.as_dense, modules) if dense is not None]
    return tuple(weights) if len(weights) == len(modules) else None
