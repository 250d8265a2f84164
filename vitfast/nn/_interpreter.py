"""The torch interpreter, for training, GPUs and tracers.

A run of steps with no leaf in it is one autograd node, whose backward walks the steps in reverse. No run is
longer than a stage, so gradients arrive layer by layer. Op by op, the same steps are the oracle.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import checkpoint as checkpointing

from vitfast import ops
from vitfast.nn._adapter import Checkpoint
from vitfast.nn._lowering import HIDDEN, Stage
from vitfast.nn._steps import NOTHING, Buffers, Context, Saved, TorchStep, torch_step
from vitfast.ops import Attention, Batch, Buffer, Norm, Pick, Product, Rotate, Sequences, Step


class _Entry(NamedTuple):
    code: TorchStep
    step: Step
    dead: list[Buffer]  # what no later step reads


class Schedule:
    """A program's steps, by stage, with the lifetimes of their buffers."""

    def __init__(self, stages: list[Stage]) -> None:
        self.stages = stages
        self._runs: dict[bool, list[list[Any]]] = {}
        self.entries: list[list[_Entry]] = [[] for _ in stages]
        live, wide = {stages[-1].stream}, {stages[-1].stream}
        for stage, entries in zip(stages[::-1], self.entries[::-1], strict=True):
            for step in stage.steps[::-1]:
                reads = ops.reads(step)
                dead = [name for name in dict.fromkeys([*reads, *step.outs]) if name not in live]
                entries.insert(0, _Entry(torch_step(step, step.outs[0] not in wide), step, dead))
                live.update(reads)
                wide.update(_read_in_full(step, wide))
        self.tensors = [
            tensor
            for entries in self.entries
            for entry in entries
            for tensor in entry.code.tensors
            if tensor is not None
        ]

    def runs(self, joins_attention: bool) -> list[list[Any]]:
        """For each stage, its nodes, and the entries between them."""
        if (runs := self._runs.get(joins_attention)) is None:

            def is_joined(entry: _Entry) -> bool:
                return entry.code.has_backward and (joins_attention or type(entry.step) is not Attention)

            runs = [[] for _ in self.entries]
            for entries, parts in zip(self.entries, runs, strict=True):
                for joined, group in itertools.groupby(entries, is_joined):
                    run = list(group)
                    parts += [_Node(run)] if joined else run
            self._runs[joins_attention] = runs
        return runs


def _read_in_full(step: Step, wide: set[Buffer]) -> tuple[Buffer, ...]:
    """The inputs that lose something if autocast's dtype is given them."""
    if isinstance(step, (Pick, Rotate)):
        return (step.x,) if step.outs[0] in wide else ()
    return () if isinstance(step, Attention) else ops.reads(step)[isinstance(step, Product) :]


def context_for(
    batch: Batch, longest: int, like: Tensor | None = None, cast: torch.dtype | None = None, **options: Any
) -> Context:
    """`longest` is the most tokens that a sequence has. `like` has the device and dtype of the stream."""
    sequences = Sequences(batch.sequences, batch.offsets, batch.offsets, longest, batch.mask, batch.bias)
    sequences = sequences if like is None else ops.for_all_layers(sequences, like)
    picked = None if batch.chosen_offsets is None else sequences._replace(q_offsets=batch.chosen_offsets)
    return Context(sequences, batch.chosen, picked, cast, **options)


def interpret(
    schedule: Schedule,
    inputs: Buffers,
    context: Context,
    runs: list[list[Any]],
    checkpoint: Checkpoint | None = None,
    streams: list[Tensor] | None = None,
) -> Tensor:
    """The program's result.

    Args:
        runs: `schedule.entries` to go op by op, or else `schedule.runs(...)`.
        checkpoint: runs each layer that has no such function of its own.
        streams: is given each layer's input, and the last one's output.
    """
    values, stream, last = dict(inputs), HIDDEN, len(runs) - 1
    for index, (stage, parts) in enumerate(zip(schedule.stages, runs, strict=True)):
        recompute = stage.checkpoint or (checkpoint if 0 < index < last else None)
        if recompute is None or not torch.is_grad_enabled():
            _run(parts, values, context)
        else:
            hidden = values.pop(stream)
            alone = functools.partial(_run_alone, parts, dict(values), context, stream, stage.stream)
            values[stage.stream], *weights = recompute(alone, hidden)
            if context.attentions is not None:
                context.attentions += weights
        stream = stage.stream
        if streams is not None and index < last:
            streams.append(values[stream])
    return values[stream]


def run_by_ops(steps: Sequence[Step], result: Buffer, batch: Batch) -> Tensor:
    """What any interpreter must make of some steps."""
    schedule, rows = Schedule([Stage(list(steps), result, [])]), max(map(len, batch.inputs.values()))
    return interpret(schedule, dict(batch.inputs), context_for(batch, rows), schedule.entries)


def _run(parts: list[Any], values: Buffers, context: Context) -> None:
    for part in parts:
        if type(part) is _Node:
            part.run(values, context)
            continue
        part.code.by_ops(values, context)
        for name in part.dead:
            del values[name]


def _run_alone(
    parts: list[Any], others: Buffers, context: Context, first: Buffer, last: Buffer, hidden: Tensor
) -> tuple[Tensor, ...]:
    """A layer with no effect but its results, since a checkpoint runs it again."""
    values = {**others, first: hidden}
    weights: list[Tensor] | None = None if context.attentions is None else []
    _run(parts, values, context if weights is None else dataclasses.replace(context, attentions=weights))
    return values[last], *(weights or ())


class _Node:
    """A run of steps that has its own backward pass."""

    def __init__(self, entries: list[_Entry]) -> None:
        written = [name for entry in entries for name in entry.step.outs]
        read = dict.fromkeys(name for entry in entries for name in ops.reads(entry.step))
        dead = {name for entry in entries for name in entry.dead}
        self.entries = entries
        self.inputs = [name for name in read if name not in written]
        self.outputs = [name for name in written if name not in dead]
        self.tensors = [tensor for entry in entries for tensor in entry.code.tensors]
        self.draws = any(type(e.step) in (Norm, Attention) and e.step.dropout_p for e in entries)  # type: ignore[union-attr]
        self._spent = [name for name in self.inputs if name in dead]
        self._needs: dict[tuple[bool, ...], Any] = {}

    def run(self, values: Buffers, context: Context) -> None:
        inputs = [values[name] for name in self.inputs]
        for name in self._spent:
            del values[name]
        if (shape := inputs[0].shape[:-1])[1:]:  # (B,N), for a leaf that may tell
            inputs = [x.flatten(0, 1) for x in inputs]
        if torch.is_grad_enabled():
            outputs = _apply(self, context, *inputs, *self.tensors)
        else:
            outputs = self.forward(inputs, context, itertools.repeat(False))[0]
        for name, out in zip(self.outputs, outputs, strict=True):
            values[name] = out.unflatten(0, shape) if shape[1:] else out

    def forward(
        self, inputs: Sequence[Tensor], context: Context, saves: Any
    ) -> tuple[list[Tensor], list[Saved]]:
        values, kept = dict(zip(self.inputs, inputs, strict=False)), []
        for (code, _, dead), is_saved in zip(self.entries, saves, strict=False):
            saved = code.forward(values, context, is_saved)
            kept.append(saved if is_saved else NOTHING)
            for name in dead:
                del values[name]
        return [values[name] for name in self.outputs], kept

    def needs(self, flags: tuple[bool, ...]) -> tuple[set[Buffer], list[Sequence[bool]], list[bool]]:
        """The buffers that need a gradient, each step's tensors that do, and the steps that have any."""
        if (found := self._needs.get(flags)) is None:
            wanted, rest = set(itertools.compress(self.inputs, flags)), iter(flags[len(self.inputs) :])
            by_step: list[Sequence[bool]] = []
            is_active = []
            for code, step, _ in self.entries:
                by_step.append(list(itertools.islice(rest, len(code.tensors))))
                is_active.append(any(by_step[-1]) or not wanted.isdisjoint(ops.reads(step)))
                wanted.update(step.outs if is_active[-1] else ())
            found = self._needs[flags] = wanted, by_step, is_active
        return found


class Steps(torch.autograd.Function):
    """The autograd node of a `_Node`."""

    @staticmethod
    def forward(ctx: Any, node: _Node, context: Context, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, (_, _, is_active) = tensors[: len(node.inputs)], node.needs(ctx.needs_input_grad[2:])
        ctx.random_state = _random_state(inputs[0]) if node.draws else None
        outputs, kept = node.forward(inputs, context, is_active)
        ctx.save_for_backward(*inputs, *[tensor for saved, _ in kept for tensor in saved])
        ctx.node, ctx.context, ctx.facts = node, context, [(len(saved), facts) for saved, facts in kept]
        ctx.shapes = [(out.shape, out.dtype) for out in outputs]
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        node, context, tensors = ctx.node, ctx.context, ctx.saved_tensors
        if torch.is_grad_enabled() or ops.interception() or ops.signature(*given) is None:
            return None, None, *_gradients_by_ops(ctx, tensors[: len(node.inputs)], given)
        wanted, needs, is_active = node.needs(ctx.needs_input_grad[2:])
        grads = {
            name: tensors[0].new_zeros(shape, dtype=dtype) if grad is None else grad
            for name, grad, (shape, dtype) in zip(node.outputs, given, ctx.shapes, strict=True)
        }
        found: list[Tensor | None] = []
        end = len(tensors)
        for index in reversed(range(len(needs))):
            (count, facts), code = ctx.facts[index], node.entries[index].code
            saved, end = (tensors[end - count : end], facts), end - count
            active = is_active[index]
            found[:0] = (
                code.backward(grads, context, saved, wanted, needs[index])
                if active
                else [None] * len(needs[index])
            )
        return None, None, *[grads.get(name) if name in wanted else None for name in node.inputs], *found


# Function's own `apply` only adds what torch.func needs, at a cost, and no transform comes this way.
_apply = super(torch.autograd.Function, Steps).apply  # type: ignore[misc]


def _gradients_by_ops(
    ctx: Any, inputs: Sequence[Tensor], given: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For a second derivative, a tracer or batched gradients: the steps again, with the same dropout."""
    node, context, create_graph = ctx.node, ctx.context, torch.is_grad_enabled()
    device, needs = inputs[0].device, ctx.needs_input_grad[2:]
    autocast = torch.autocast(device.type, context.cast, enabled=context.cast is not None)
    with torch.enable_grad(), autocast, _drawing_again(ctx.random_state, device):
        # Aliases, since a tensor's gradient must not include what reaches it through another argument.
        aliases = {id(x): x.view_as(x) for x in (*inputs, *node.tensors) if x is not None and x.requires_grad}
        values = {name: aliases.get(id(x), x) for name, x in zip(node.inputs, inputs, strict=True)}
        for code, step, _ in node.entries:
            torch_step(_with_tensors(step, aliases), code.is_narrow).by_ops(values, context)
    pairs = [(values[name], grad) for name, grad in zip(node.outputs, given, strict=True) if grad is not None]
    outs, grads = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
    found = torch.autograd.grad(
        outs, list(aliases.values()), grads, create_graph=create_graph, allow_unused=True
    )
    by_id = dict(zip(aliases, found, strict=True))
    return [
        by_id.pop(id(x), None) if need else None
        for x, need in zip((*inputs, *node.tensors), needs, strict=True)
    ]


def _with_tensors(part: Any, tensors: dict[int, Tensor]) -> Any:
    if not isinstance(part, tuple):
        return tensors.get(id(part), part)
    items = [_with_tensors(item, tensors) for item in part]
    return part._make(items) if hasattr(part, "_make") else tuple(items)


def _random_state(like: Tensor) -> Any:
    if like.is_cpu:
        return torch.get_rng_state()
    if not ops.may_read_values(like):
        return None
    if like.is_cuda:  # checkpointing's own function takes as long as a layer
        return [like.get_device()], [torch.cuda.default_generators[like.get_device()].get_state()]
    return checkpointing.get_device_states(like)


@contextlib.contextmanager
def _drawing_again(state: Any, device: torch.device) -> Iterator[None]:
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], enabled=state is not None):
        if state is not None:
            torch.set_rng_state(state) if on_cpu else checkpointing.set_device_states(*state)
        yield
