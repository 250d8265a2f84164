"""The gate's view of a model, in words."""

import itertools
from typing import Any

from torch import nn

from vitfast import ops
from vitfast.nn._plan import Layer, Plan, Refused, name_of, plan_of
from vitfast.nn._run_native import MOST_UNFROZEN_TOKENS, native_plan


class Explanation(str):
    """Text that an interactive prompt shows as it is."""

    __repr__ = str.__str__


def explain(model: nn.Module) -> str:
    """For each run of layers in `model`: the route that it takes, the back end, and the reason.

    Args:
        model: any module. It is not run, but a frozen one has its weights packed, as by its first call.

    Returns:
        A few lines for each encoder in the model, to print.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    lines = []
    for name, owner in model.named_modules():
        if hasattr(type(owner), "_adapter"):
            lines += [f"{name or 'model'}: {type(owner).__name__}", *(f"  {line}" for line in _lines(owner))]
    return Explanation(
        "\n".join(lines) or f"{type(model).__name__} has no fused encoder: call vitfast.fuse on it"
    )


def _lines(owner: Any) -> list[str]:
    plan, device = plan_of(owner), next(owner.parameters()).device.type
    if (
        reason := owner._refusal(plan, {}, {"output_hidden_states": False})
        if hasattr(owner, "_refusal")
        else plan.refusal
    ):
        return [f"all layers: the original's forward pass, because {reason}"]
    runner, lines, start = _runner(plan, device), [], 0
    for route, run in itertools.groupby(plan.layers, lambda layer: _route(layer, runner)):
        end = start + len(list(run))
        lines.append(f"layer {start}: {route}" if end == start + 1 else f"layers {start}-{end - 1}: {route}")
        start = end
    if not plan.is_tokenwise:
        lines.append("padding: computed, because a module that is called may mix tokens, or is watched")
    elif getattr(owner, "_skip_padding", True):
        lines.append("padding: skipped")
    else:
        lines.append("padding: skipped under a head that reads one row, or with skip_padding=True")
    if plan.frozen and plan.frozen.cuda_graphs and device != "cuda":
        lines.append("cuda_graphs: does nothing, because the model is not on a GPU")
    for op in ("attention", "add_layer_norm", *(["linear"] if device == "cpu" else [])):
        lines.append("{}: {} back end ({})".format(op, *ops.explain(op, device)))
    return lines


def _route(layer: Layer | Refused, runner: str) -> str:
    if isinstance(layer, Refused):
        return f"its own forward pass, because {layer.reason}"
    called = sorted({name_of(leaf) for leaf in layer.leaves()})
    return runner + (f"; calls {', '.join(called)}" if called else "")


def _runner(plan: Plan, device: str) -> str:
    if plan.frozen is None:
        is_native = device == "cpu" and not ops.interception() and native_plan(plan, None).encoder
        short = f" (inference on up to {MOST_UNFROZEN_TOKENS} tokens runs natively)" if is_native else ""
        return f"op by op, because the model is not frozen{short}"
    precision = plan.frozen.precision or "the weights' dtype"
    if device != "cpu":
        graphs = plan.frozen.cuda_graphs and device == "cuda" and plan.is_tokenwise and not plan.leaves
        if not graphs or any(layer.rotary for layer in plan.lowered):
            return f"op by op, in {precision}"
        return f"a CUDA graph for each bucket of shape (op by op under a position bias), in {precision}"
    if obstacle := ops.interception() or native_plan(plan, plan.frozen.precision).obstacle:
        return f"op by op, in {precision}, because {obstacle}"
    return f"one native call, in {precision}"
