"""The route of an ordinary call, in words."""

import itertools
from typing import Any

import torch
from torch import nn

from vitfast import ops
from vitfast.nn._adapter import Block
from vitfast.nn._encoder import Encoder, encoder_of
from vitfast.nn._gate import RefusedLayer
from vitfast.nn._layouts import Packed, Rows, Tokens
from vitfast.nn._lowering import HIDDEN, Stage
from vitfast.nn._program import name_of
from vitfast.nn._route import MOST_UNFROZEN_TOKENS, Route, choose_route

_INTERPRETERS = {
    "native": "one native call",
    "graph": "a CUDA graph for each bucket of shape",
    "layers": "layer by layer",
    "ops": "op by op",
}


class Explanation(str):
    """Text that an interactive prompt shows as it is."""

    __repr__ = str.__str__


def explain(model: nn.Module) -> str:
    """For each run of layers in `model`: the route that it takes, the back end, and the reason.

    Args:
        model: any module. It is not run.

    Returns:
        A few lines for each encoder in the model, to print.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    lines = []
    for name, part in model.named_modules():
        if tell := _lines if hasattr(type(part), "_adapter") else getattr(type(part), "_explain", None):
            lines += [f"{name or 'model'}: {type(part).__name__}", *(f"  {line}" for line in tell(part))]
    return Explanation(
        "\n".join(lines) or f"{type(model).__name__} has no fused encoder: call vitfast.fuse on it"
    )


def _lines(model: Any) -> list[str]:
    encoder = encoder_of(model)
    if refusal := model._refusal(encoder, {}, {}) if hasattr(model, "_refusal") else encoder.refusal:
        return [f"all layers: the original's forward pass, because {refusal.reason}"]
    route, device = _route(encoder, "visible", MOST_UNFROZEN_TOKENS + 2), encoder.like.device.type
    words = _INTERPRETERS[route.interpreter]
    words += ", in " + (route.precision or "the weights' dtype") if encoder.frozen else ""
    words += f", because {route.reason}" if route.reason else ""
    with torch.no_grad():
        if not encoder.frozen and _route(encoder, "all", 2).native:
            words += f" (until it is frozen, inference runs natively on up to {MOST_UNFROZEN_TOKENS} tokens)"

    lines, start = [], 0
    layers = zip(encoder.layers, route.program.stages[1:-1], strict=True)
    for text, run in itertools.groupby(layers, lambda pair: _of_layer(pair[0], pair[1], words)):
        end = start + len(list(run))
        lines.append(f"layer {start}: {text}" if end == start + 1 else f"layers {start}-{end - 1}: {text}")
        start = end
    lines.append(f"padding: {_of_padding(model, encoder, route)}")
    if (packed := encoder.packed_weights(encoder.like)) and packed.watch.compared:
        lines.append(
            f"weights: each call is slowed by comparing {packed.watch.compared} of them whole, because "
            "a view, a state_dict, an array or another process shares their memory"
        )
    if encoder.frozen and encoder.frozen.cuda_graphs and device != "cuda":
        lines.append("cuda_graphs: does nothing, because the model is not on a GPU")
    for op in ("attention", "add_layer_norm", *(["linear"] if device == "cpu" else [])):
        lines.append("{}: {} back end ({})".format(op, *ops.explain(op, device)))
    return lines


def _route(encoder: Encoder, rows: Rows, length: int) -> Route:
    """For one text that ends in padding."""
    like = encoder.like
    names = encoder.embeddings[0] if encoder.embeddings else [HIDDEN]
    inputs = {name: torch.zeros(1, length, device=like.device) for name in names}
    mask = (torch.arange(length, device="cpu") < length - 1).view(1, 1, 1, length)
    return choose_route(encoder, Tokens(inputs, (1, length), like, mask, None, rows, 0))


def _of_layer(layer: Block | RefusedLayer, stage: Stage, route: str) -> str:
    if isinstance(layer, RefusedLayer):
        return f"its own forward pass, because {layer.refusal.reason}"
    called = sorted(set(map(name_of, stage.leaves)))
    return route + (f"; calls {', '.join(called)}" if called else "")


def _of_padding(model: Any, encoder: Encoder, route: Route) -> str:
    if hasattr(model, "_returns_cache") and model._returns_cache(encoder):
        return "computed, because a cache is returned: set config.use_cache = False"
    if not encoder.is_tokenwise:
        return "computed, because a module that is called may mix tokens, or is watched"
    if not isinstance(route.layout, Packed):
        return "computed, because this route keeps sequences at one length"
    skips = getattr(model, "_skip_padding", True)
    return "skipped" if skips else "skipped under a head that reads one row, or with skip_padding=True"
