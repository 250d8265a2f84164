"""A model's layers as tensors and numbers. Made at the first call, and kept while its watch stands."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from vitfast import ops
from vitfast.nn import _gate as gate
from vitfast.nn._adapter import Adapter, Block, Branch
from vitfast.nn._watch import Watch

Leaf = Callable[[Tensor], Tensor]  # a module that no kernel stands in for, such as LoRA's
Projection = ops.Dense | Leaf
Norm = ops.Norm | Leaf | None


class Rejoin(NamedTuple):
    """residual + after(dropout(projection(x)) * factor), and the branch's norm."""

    projection: Projection
    norm: Norm
    dropout_p: float
    factor: Tensor | None
    after: tuple[Leaf, ...]


class Layer(NamedTuple):
    """A `Block`, with what the gate knows of each module in its place."""

    pre_norm: bool
    qkv: tuple[Projection, ...]
    head_width: int
    scale: float
    attention_dropout: float
    attention: Rejoin
    expansion: tuple[Projection, ...]
    activation: str | Leaf
    halved: bool
    inner: tuple[Leaf, ...]
    mlp: Rejoin
    pattern: tuple[bool, int | None]  # causal, window
    rotary: str | None
    checkpoint: Callable[..., Any] | None

    def projections(self) -> tuple[Projection, ...]:
        return *self.qkv, self.attention.projection, *self.expansion, self.mlp.projection

    def leaves(self) -> list[Leaf]:
        others = self.activation, *self.inner, *self.attention.after, *self.mlp.after
        return [
            part
            for part in (*self.projections(), self.attention.norm, self.mlp.norm, *others)
            if callable(part)
        ]


@final
class Refused(NamedTuple):
    """A layer that runs its own `forward`."""

    module: nn.Module
    reason: str
    runs_alone: bool  # if not, only its model knows how to call it


class Plan:
    """Threads share it, so nothing in it changes once it is made, but for what a runner adds whole."""

    def __init__(self, owner: nn.Module, adapter: Adapter) -> None:
        self.refusal = gate.container_refusal(owner, adapter.outer_classes)
        self.modules = [] if self.refusal else list(gate.find(owner, adapter.layers))
        self.configs: list[Any] = []
        self.layers = [self._layer(module, adapter) for module in self.modules]
        final_norm = gate.find(owner, adapter.final_norm) if adapter.final_norm else None
        self.final_norm = None if final_norm is None else _norm(final_norm)
        self.refused = [layer for layer in self.layers if isinstance(layer, Refused)]
        self.lowered = [layer for layer in self.layers if isinstance(layer, Layer)]
        self.leaves = [leaf for layer in self.lowered for leaf in layer.leaves()]
        self.leaves += [self.final_norm] if callable(self.final_norm) else []
        linears = [
            module for layer in self.modules for module in layer.modules() if type(module) is nn.Linear
        ]
        # Whether layers may be given just the tokens that matter, end to end.
        self.is_tokenwise = bool(self.layers) and not self.refused
        self.is_tokenwise &= all(gate.is_tokenwise(module) for module in (*self.leaves, *linears))
        self.has_patterns = any(layer.pattern != (False, None) for layer in self.lowered)
        self.frozen = linears[0].__dict__.get("_frozen") if linears else None
        self.tensors = _tensors_of([self.lowered, self.final_norm])
        self.prepared: dict[Any, Any] = {}  # a runner's: a native encoder, or CUDA graphs

    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), self.tensors))

    def _layer(self, module: nn.Module, adapter: Adapter) -> Layer | Refused:
        is_usual = adapter.calls_layers and type(module) is adapter.layer_classes[""]
        if reason := gate.container_refusal(module, adapter.layer_classes):
            return Refused(module, reason, is_usual)
        block = adapter.describe(module)
        if block.config is not None:
            self.configs.append(block.config)
            if reason := gate.attention_refusal(block.config):
                return Refused(module, reason, False)
        if block.unsupported:
            return Refused(module, f"it uses {block.unsupported}", is_usual)
        if isinstance(dropout := block.attention_dropout, nn.Module):
            if (rate := gate.as_dropout(dropout)) is None:
                return Refused(module, "the dropout of its attention weights is hooked or replaced", is_usual)
            block = block._replace(attention_dropout=rate)
        layer = _lower(block)
        if getattr(module, "chunk_size_feed_forward", 0) and not all(map(gate.is_tokenwise, layer.leaves())):
            return Refused(
                module, "a module in it is hooked, and would see its MLP's chunks joined", is_usual
            )
        return layer


class _Kept:
    """A plan in its owner's `__dict__`. A shallow copy of the owner gets this too, and must not use it."""

    def __init__(self, owner: nn.Module, adapter: Adapter) -> None:
        self.owner, self.children, self.plan = id(owner), dict(owner._modules), Plan(owner, adapter)
        paths = [adapter.layers, *adapter.outer_classes, adapter.final_norm or adapter.layers]
        tops = [gate.find(owner, name) for name in {path.partition(".")[0] for path in paths}]
        modules = {module: None for top in tops if isinstance(top, nn.Module) for module in top.modules()}
        configs = {id(config): vars(config) for config in self.plan.configs}
        self.watch = Watch(
            list(modules), [*configs.values(), *(gate.attention_registries() if configs else ())]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def plan_of(owner: Any) -> Plan:
    """`owner` has an `_adapter`."""
    if torch.compiler.is_compiling():  # whose guards do the watching
        return Plan(owner, owner._adapter)
    kept = owner.__dict__.get("_kept_plan")
    if kept is None or kept.owner != id(owner) or kept.children != owner._modules or not kept.watch.stands():
        if ops.interception():  # the parameters may be a tracer's, which must not outlive the call
            return Plan(owner, owner._adapter)
        kept = owner.__dict__["_kept_plan"] = _Kept(owner, owner._adapter)
    return kept.plan


def plan_alone(block: Block) -> Plan:
    """For a layer that has no other way to run itself."""
    holder = nn.ModuleList([nn.Identity()])
    return Plan(holder, Adapter("", {"": nn.Identity}, lambda _: block))


def name_of(leaf: Leaf) -> str:
    """With its package, since LoRA's class is a `Linear` too."""
    return f"{type(leaf).__module__.partition('.')[0]}.{type(leaf).__name__}"


def _lower(block: Block) -> Layer:
    return Layer(
        pre_norm=block.pre_norm,
        qkv=_projections(block.qkv),
        head_width=block.head_width,
        scale=block.scale,
        attention_dropout=block.attention_dropout,  # type: ignore[arg-type]
        attention=_rejoin(block.attention),
        expansion=_projections(block.expansion),
        activation=gate.as_activation(block.activation) or block.activation,
        halved=block.halved,
        inner=_active(block.inner),
        mlp=_rejoin(block.mlp),
        pattern=(block.causal, block.window),
        rotary=block.rotary,
        checkpoint=block.checkpoint,
    )


def _rejoin(branch: Branch) -> Rejoin:
    after, dropout_p, factor = _active(branch.after), 0.0, None
    if after and (rate := gate.as_dropout(after[0])):
        after, dropout_p = after[1:], rate
    if after and (factor := gate.as_factor(after[0])) is not None:
        after = after[1:]
    return Rejoin(_projections([branch.projection])[0], _norm(branch.norm), dropout_p, factor, after)


def _projections(modules: Sequence[nn.Module]) -> tuple[Projection, ...]:
    return tuple(gate.as_dense(module) or module for module in modules)


def _norm(module: nn.Module) -> Norm:
    return None if gate.as_dropout(module) == 0 else gate.as_norm(module) or module


def _active(modules: Sequence[nn.Module]) -> tuple[nn.Module, ...]:
    return tuple(module for module in modules if gate.as_dropout(module) != 0)


def _tensors_of(part: Any) -> list[Tensor]:
    if isinstance(part, (tuple, list)):
        return [tensor for inner in part for tensor in _tensors_of(inner)]
    return [part] if isinstance(part, Tensor) else []
