"""What the gate saw of a model, and the programs lowered from that. Kept for as long as its watch stands."""

import itertools
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from vitfast import ops
from vitfast.nn import _gate as gate
from vitfast.nn._adapter import Adapter, Block
from vitfast.nn._frozen import Frozen, PackedWeights
from vitfast.nn._gate import Refusal, RefusedLayer
from vitfast.nn._lowering import Form, lower
from vitfast.nn._program import Program
from vitfast.nn._watch import Watch
from vitfast.ops import Product

_requires_grad = attrgetter("requires_grad")


class Encoder:
    """Threads share it, so nothing in it changes once it is made, but for what is added or replaced whole.

    Args:
        is_kept: whether it may serve later calls, and so needs a watch.
    """

    def __init__(self, model: nn.Module, adapter: Adapter, is_kept: bool = False) -> None:
        self._model_id, self._children = id(model), dict(model._modules)
        self._config = getattr(model, "config", None)
        self._watch = Watch(map(self._children.get, _roots(adapter)), self._config) if is_kept else None

        outer = gate.container_refusal(model, adapter.outer_classes)
        modules = (
            [] if outer else list(adapter.order(model) if adapter.order else gate.find(model, adapter.layers))
        )
        self.layers = [gate.as_block(module, adapter) for module in modules]
        self.blocks = [layer for layer in self.layers if isinstance(layer, Block)]
        self.refused = [layer for layer in self.layers if isinstance(layer, RefusedLayer)]
        # Why only the model's own forward pass can run it.
        self.refusal = outer or next(
            (of_layer(layer) for layer in self.refused if not layer.runs_alone), None
        )
        # A layer that is called takes a mask that transformers makes from the embedded tokens.
        paths = None if self.refused else adapter.embeddings
        self.embeddings = None if paths is None else gate.as_embeddings(model, paths)
        self._final_norm = gate.find(model, adapter.final_norm) if adapter.final_norm else None

        self._programs: dict[Form, Program] = {}
        self._packed: PackedWeights | None = None
        self._whole = self.program(Form(takes_ids=self.embeddings is not None))
        self.leaves = [leaf for stage in self._whole.stages for leaf in stage.leaves]
        # Whether layers may be given just the tokens that matter, end to end.
        self.is_tokenwise = (
            bool(self.layers) and not self.refused and all(map(gate.is_tokenwise, self.leaves))
        )
        self.widest_head = max([block.head_width for block in self.blocks], default=1)
        self.has_window = any(block.window is not None for block in self.blocks)
        self.has_pattern = self.has_window or any(block.causal for block in self.blocks)
        self.has_checkpoint = any(block.checkpoint is not None for block in self.blocks)
        linears = [part for module in modules[:1] for part in module.modules() if type(part) is nn.Linear]
        self.frozen: Frozen | None = linears[0].__dict__.get("_frozen") if linears else None

    @classmethod
    def of_block(cls, block: Block) -> "Encoder":
        """For a layer that has no other way to run itself."""
        return cls(nn.ModuleList([nn.Identity()]), Adapter("", {"": nn.Identity}, lambda _: block))

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()

    def stands_for(self, model: nn.Module) -> bool:
        """A shallow copy of the model has this encoder too, and must not use it."""
        is_own = self._model_id == id(model) and self._config is vars(model).get("config")
        return (
            is_own and self._children == model._modules and self._watch is not None and self._watch.stands()
        )

    def needs_grad(self) -> bool:
        if not torch.is_grad_enabled():
            return False
        with ops.without_subclass_functions():
            return any(map(_requires_grad, self._whole.tensors))

    def program(self, form: Form, packed: PackedWeights | None = None) -> Program:
        programs = self._programs if packed is None else packed.programs
        if (program := programs.get(form)) is None:
            stages = lower(self.embeddings, self.layers, self._final_norm, form)
            if packed is not None:
                for stage in stages[1:-1]:
                    stage.steps[:] = [packed.in_place_of(s) if type(s) is Product else s for s in stage.steps]
            program = programs[form] = Program(stages)
        return program

    def packed_weights(self, like: Tensor) -> PackedWeights | None:
        """A frozen model's current ones, for tokens like these. Embeddings and heads are never among them."""
        if self.frozen is None or not like.is_cpu:
            self._packed = None
            return None
        precision, packed = self.frozen.precision_for(like), self._packed
        if packed is None or not packed.serve(precision):
            packed = self._packed = None  # first, or the old copies and the new would be in memory at once
            steps = itertools.chain.from_iterable(stage.steps for stage in self._whole.stages[1:-1])
            packed = self._packed = PackedWeights([s for s in steps if type(s) is Product], precision)
        return packed

    @property
    def like(self) -> Tensor:
        """A tensor with the device and dtype of the model's tokens."""
        return self._whole.tensors[0] if self._whole.tensors else torch.empty(0)


def encoder_of(model: Any) -> Encoder:
    """`model` has an `_adapter`."""
    if torch.compiler.is_compiling():  # whose guards do the watching
        return Encoder(model, model._adapter)
    encoder = model.__dict__.get("_kept_encoder")
    if encoder is None or not encoder.stands_for(model):
        if ops.interception():  # the parameters may be a tracer's, which must not outlive the call
            return Encoder(model, model._adapter)
        encoder = model.__dict__["_kept_encoder"] = Encoder(model, model._adapter, is_kept=True)
    return encoder


def of_layer(layer: RefusedLayer) -> Refusal:
    return layer.refusal._replace(reason=f"of a {type(layer.module).__name__}, {layer.refusal.reason}")


def _roots(adapter: Adapter) -> set[str]:
    paths = [adapter.layers, *adapter.outer_classes, adapter.final_norm or adapter.layers]
    if embeddings := adapter.embeddings:
        paths += [*embeddings.classes, *embeddings.tables.values(), *embeddings.after]
    return {path.partition(".")[0] for path in paths}
