"""Takes one call's tokens along their route.

It does no work that nobody reads: padding is removed once for all layers, and the last layer computes only
the rows that the caller asks for.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from vitfast import ops
from vitfast.nn._adapter import Checkpoint
from vitfast.nn._cache import Cache, KeyValueCache
from vitfast.nn._encoder import Encoder, of_layer
from vitfast.nn._graphs import Graphs
from vitfast.nn._interpreter import context_for, interpret
from vitfast.nn._layouts import Encoded, Rows, Tokens
from vitfast.nn._lowering import HIDDEN, OWN_MASK, rotary_inputs
from vitfast.nn._route import Route, choose_route
from vitfast.ops import Batch


def encode(
    encoder: Encoder,
    hidden: Tensor | Mapping[str, Tensor],
    mask: Tensor | None = None,
    *,
    rows: Rows = "all",
    pooled_at: int | Tensor = 0,
    bias: Tensor | None = None,
    rotary: Mapping[str, tuple[Tensor, Tensor]] = {},
    head_mask: Tensor | None = None,
    output_attentions: bool = False,
    output_hidden_states: bool = False,
    cache: Cache | None = None,
    checkpoint: Checkpoint | None = None,
    own_mask: Callable[[], Any] | None = None,
) -> Encoded:
    """Run tokens through an encoder's layers.

    Args:
        hidden: (B,N,D). Or, if the encoder has `embeddings`, the ids for each table: the first are (B,N).
        mask: 4-D, as `ops.attention` takes it. If it is left on the host, nothing waits for the GPU.
        rows: the results that the caller reads. "first" is each sequence's pooled row, which always comes.
            "visible" gives zeros at tokens that the mask hides from every query. A boolean (B,N) picks rows.
        pooled_at: the place of that row, in all sequences or in each.
        bias: (1,H,N,N), added to every layer's scores. It may depend only on a key's offset from its query.
        rotary: the (B or 1,N,head width) cosines and sines of the tables that the layers name.
        head_mask: (heads) or (layers,heads), a factor on the attention weights.
        checkpoint: runs each layer that has no such function of its own.
        own_mask: makes the mask that a refused layer takes. By default that is `mask`, made additive.
    """
    inputs, like = ({HIDDEN: hidden}, hidden) if isinstance(hidden, Tensor) else (dict(hidden), encoder.like)
    count, length = next(iter(inputs.values())).shape[:2]
    for table, angles in rotary.items():
        inputs.update(zip(rotary_inputs(table), angles, strict=True))
    needs_weights = output_attentions or head_mask is not None
    others: dict[str, Any] = {}
    if encoder.refused:
        _announce_refused_layers(encoder, needs_weights or cache is not None)
        others[OWN_MASK] = own_mask() if own_mask else _additive(mask, like)
    if mask is not None and _hides_nothing(mask):
        mask = None

    tokens = Tokens(inputs, (count, length), like, mask, bias, rows, pooled_at)
    options = needs_weights or output_hidden_states, cache, checkpoint
    while (route := choose_route(encoder, tokens, *options)).native is not None:
        batch = route.layout.batch
        if isinstance(cache, KeyValueCache):
            batch = batch._replace(stored=cache.room_for_native(encoder.blocks[0], count, length))
        try:
            return route.layout.restore(route.native(batch, like.dtype))
        except ops.StaleProgram:  # as after `model.double()`
            route.program.drop_native()

    layout, batch = route.layout, route.layout.batch
    streams: list[Tensor] | None = [] if output_hidden_states else None
    attentions: list[Tensor] | None = [] if output_attentions else None

    def run(batch: Batch, longest: int) -> Tensor:
        schedule, cast = route.program.schedule, ops.autocast_to(like)
        context = context_for(
            batch, longest, like, cast, cache=cache, head_mask=head_mask, attentions=attentions
        )
        runs = schedule.entries
        if route.interpreter != "ops":
            is_bare = not needs_weights and cache is None
            runs = schedule.runs(is_bare and _joins_attention(encoder, like, context.sequences))
        return interpret(schedule, {**batch.inputs, **others}, context, runs, checkpoint, streams)

    with _in_precision(encoder, route, like):
        out = route.program.once(Graphs).run(run, batch, like) if route.interpreter == "graph" else None
        out = run(batch, layout.longest) if out is None else out
    encoded = layout.restore(out)
    if streams is None and attentions is None:
        return encoded
    states, weights = (None if found is None else tuple(found) for found in (streams, attentions))
    return encoded._replace(hidden_states=states, attentions=weights)


def _joins_attention(encoder: Encoder, like: Tensor, sequences: ops.Sequences) -> bool:
    if not torch.is_grad_enabled():
        return True
    kinds = {(block.head_width, block.causal, block.window) for block in encoder.blocks}
    return all(
        ops.has_attend_backward(like, width, sequences, causal, window) for width, causal, window in kinds
    )


def _in_precision(encoder: Encoder, route: Route, like: Tensor) -> contextlib.AbstractContextManager[object]:
    """Packed weights bring their own precision. On a GPU, autocast gives it."""
    if encoder.frozen and (asked := encoder.frozen.precision) not in (None, route.precision):
        ops.announce_fallback(f"the layers run in their own dtype, not in {asked}: {route.reason}")
    if route.precision == "int8" and not like.is_cpu:
        raise ValueError(f"int8 has a kernel for the CPU only, but the model is on {like.device}")
    if route.precision == "float32" or (route.precision and not like.is_cpu):
        return torch.autocast(like.device.type, torch.bfloat16, enabled=route.precision == "bfloat16")
    return contextlib.nullcontext()


def _hides_nothing(mask: Tensor) -> bool:
    is_cheap = mask.is_cpu and mask.dtype == torch.bool and mask.shape[2] == 1
    return is_cheap and ops.may_read_values(mask) and bool(mask.all())


def _announce_refused_layers(encoder: Encoder, needs_inside: bool) -> None:
    for layer in encoder.refused:
        if needs_inside:
            raise ValueError(
                f"output_attentions, head_mask and caches need plain layers, but {of_layer(layer).reason}"
            )
        name, reason = type(layer.module).__name__, layer.refusal.reason
        ops.announce_fallback(f"a {name} runs unfused, and padding is not skipped: {reason}")


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    lowest = torch.finfo(ops.autocast_dtype(like)).min
    return like.new_zeros(mask.shape).masked_fill(~mask.to(like.device), lowest)
