"""The words in which a family declares itself. Models keep their modules, and so their parameter names."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn

Classes = Mapping[str, type[nn.Module] | tuple[type[nn.Module], ...]]  # by path; a tuple gives a choice
Checkpoint = Callable[..., Any]  # as `torch.utils.checkpoint.checkpoint`


class Branch(NamedTuple):
    """How attention's or the MLP's result joins the residual stream, and the norm that belongs to it."""

    projection: nn.Module
    norm: nn.Module
    after: tuple[nn.Module, ...] = ()  # between the projection and the sum: dropout, layer scale, drop path


class Block(NamedTuple):
    """One layer, by the modules that hold its weights."""

    pre_norm: bool
    qkv: tuple[nn.Module, ...]  # three projections, or one that gives all three side by side
    head_width: int
    scale: float
    attention_dropout: float | nn.Module  # zero outside training; or the module, if the original calls it
    attention: Branch
    expansion: tuple[nn.Module, ...]  # one projection, or a gated MLP's activated one and its factor
    activation: Callable[[Tensor], Tensor]
    mlp: Branch
    halved: bool = False  # the one projection gives a gated MLP's two side by side
    inner: tuple[nn.Module, ...] = ()  # between the activation and the MLP's last projection
    qk_norms: tuple[nn.Module, ...] = ()  # of each head of the queries, and of the keys
    causal: bool = False
    window: int | None = None  # how far to each side a query sees
    rotary: str | None = None  # which of the model's tables of rotary positions it takes
    checkpoint: Checkpoint | None = None
    config: Any = None  # transformers', which names the attention function
    unsupported: str | None = None  # a variant that these words cannot describe


class Embeddings(NamedTuple):
    """The sum of some tables' rows, and the modules that it then passes. A path may hold None."""

    classes: Classes
    tables: Mapping[str, str]  # the path of each `nn.Embedding`, by the name of its ids
    after: tuple[str, ...] = ()


class Adapter(NamedTuple):
    """Where a family's layers lie, and the modules whose `forward` the encoder stands in for, by path."""

    layers: str
    layer_classes: Classes  # from a layer, which is ""
    describe: Callable[[Any], Block]
    outer_classes: Classes = MappingProxyType({})
    final_norm: str | None = None
    embeddings: Embeddings | None = None
    calls_layers: bool = True  # whether `layer(hidden, mask)` runs one layer alone
    is_causal: bool = False  # what the attention modules are built with, in an attribute of this name
    order: Callable[[Any], Sequence[nn.Module]] | None = (
        None  # a model's layers as they run, if not as they lie
    )


def checkpoint_of(layer: Any) -> Checkpoint | None:
    """For a layer that follows transformers' `gradient_checkpointing_enable`."""
    return layer._gradient_checkpointing_func if layer.gradient_checkpointing and layer.training else None
