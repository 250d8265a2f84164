"""The one place that decides whether a kernel may stand in for a module.

It works from lists of what is known to be the same, by exact class and unpatched code. All else is called.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard, TypeVar, final

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as torch_modules

from vitfast import ops
from vitfast.nn._adapter import Adapter, Block, Classes, Embeddings
from vitfast.nn._unpatched import is_from, source_of
from vitfast.nn._weight_watch import WatchedParameter
from vitfast.ops import Dense, Norm

Kind = TypeVar("Kind", bound=nn.Module)

GLOBAL_HOOKS = tuple(
    getattr(torch_modules, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)

# Classes go by package and name, so that none has to be imported to be known.
_ACTIVATIONS = {
    "gelu": ("torch.GELU", "transformers.GELUActivation", "timm.GELU"),
    "gelu_tanh": ("transformers.GELUTanh", "transformers.NewGELUActivation", "timm.GELUTanh"),
    "quick_gelu": ("transformers.QuickGELUActivation", "timm.QuickGELU"),
    "silu": ("torch.SiLU", "transformers.SiLUActivation"),
    "relu": ("torch.ReLU",),
}
_LAYER_NORMS = ("torch.LayerNorm", "timm.LayerNorm")
_RMS_NORMS = {  # with the name of their epsilon
    "torch.RMSNorm": "eps",
    "timm.RmsNorm": "eps",
    "transformers.EuroBertRMSNorm": "variance_epsilon",
    "transformers.Qwen3RMSNorm": "variance_epsilon",
}
_LAYER_SCALES = {  # with the name of their factor
    "timm.LayerScale": "gamma",
    **{
        f"transformers.{name}LayerScale": "lambda1" for name in ("Dinov2", "Dinov2WithRegisters", "DINOv3ViT")
    },
}
_DROP_PATHS = (
    "timm.DropPath",
    *(f"transformers.{name}DropPath" for name in ("Dinov2", "Dinov2WithRegisters", "Dinov3ViT")),
)
_TOKENWISE = (
    *(name for names in _ACTIVATIONS.values() for name in names),
    *_LAYER_NORMS,
    *_RMS_NORMS,
    *_LAYER_SCALES,
    *(f"torch.{name}" for name in ("Linear", "Identity", "Dropout", "Tanh", "Sigmoid", "Mish")),
    *(f"torch.{name}" for name in ("Sequential", "ModuleDict", "ParameterDict")),
)
_ATTENTION_FUNCTIONS = (
    None,
    "eager",
    "sdpa",
    "flex_attention",
    "vitfast",
    *(f"flash_attention_{n}" for n in "234"),
)


class Refusal(NamedTuple):
    """Why only a module's own `forward` can run it."""

    reason: str
    is_lasting: bool = False  # it is how the module was built, while hooks and patches come and go


@final
class RefusedLayer(NamedTuple):
    module: nn.Module
    refusal: Refusal
    runs_alone: bool  # if not, only its model knows how to call it


def is_hooked(module: nn.Module) -> bool:
    """Whether somebody sees, or changes, what goes into a module or comes out of it."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks or any(GLOBAL_HOOKS):
        return True
    # transformers leaves hooks of its own behind, which are idle unless its forward pass runs.
    hooks = module._forward_hooks
    if hooks and any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks.values()):
        return True
    return any(name in module.__dict__ for name in _methods(type(module)))


def is_plain(module: object, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether calling `module` does just what the authors of `kind` wrote."""
    return type(module) is kind and is_unpatched(kind) and not is_hooked(module)


@torch.compiler.assume_constant_result
def is_unpatched(kind: type) -> bool:
    return source_of(kind).is_original


def container_refusal(root: nn.Module, classes: Classes) -> Refusal | None:
    for path, choice in classes.items():
        if path.endswith(".*"):  # each child
            children = getattr(find(root, path[:-2]), "_modules", ())
            if refusal := container_refusal(root, {path[:-1] + name: choice for name in children}):
                return refusal
            continue
        module = find(root, path)
        kind = choice if isinstance(choice, type) else type(module) if type(module) in choice else choice[0]
        if not is_plain(module, kind):
            where = f"its `{path}`" if path else "it"
            if type(module) is not kind:
                return Refusal(f"{where} is replaced by a {type(module).__name__}", is_lasting=True)
            if is_unpatched(kind):
                return Refusal(f"{where} is hooked")
            return Refusal(f"the code of {kind.__name__} is patched")
    return None


def as_block(layer: nn.Module, adapter: Adapter) -> Block | RefusedLayer:
    """A block that comes from here has a number for its attention's dropout."""
    runs_alone = adapter.calls_layers and type(layer) is adapter.layer_classes[""]
    if refusal := container_refusal(layer, adapter.layer_classes):
        return RefusedLayer(layer, refusal, runs_alone)
    block, parts = adapter.describe(layer), [find(layer, path) for path in adapter.layer_classes]
    if block.config is not None and (refusal := attention_refusal(block.config, block.causal)):
        return RefusedLayer(layer, refusal, False)

    rate: Any = block.attention_dropout
    rate = as_dropout(rate) if isinstance(rate, nn.Module) else rate
    head_norms = [as_norm(norm) for norm in block.qk_norms if as_dropout(norm) != 0]
    mlp = *block.expansion, block.activation, block.mlp.projection, block.mlp.norm, *block.mlp.after
    if block.unsupported:
        refusal = Refusal(f"it uses {block.unsupported}", is_lasting=True)
    elif any(getattr(part, "is_causal", adapter.is_causal) != adapter.is_causal for part in parts):
        refusal = Refusal("its attention's is_causal has been switched")
    elif rate is None:
        refusal = Refusal("the dropout of its attention weights is hooked or replaced")
    elif any(norm is None or norm.width != block.head_width for norm in head_norms):
        refusal = Refusal("the norm of its queries or keys is hooked or replaced")
    elif any(getattr(part, "chunk_size_feed_forward", 0) for part in parts) and not all(
        map(is_tokenwise, mlp)
    ):
        refusal = Refusal("a module in it is hooked, and would see its MLP's chunks joined")
    return RefusedLayer(layer, refusal, runs_alone) if refusal else block._replace(attention_dropout=rate)


def as_embeddings(
    model: nn.Module, paths: Embeddings
) -> tuple[dict[str, nn.Embedding], list[nn.Module]] | None:
    """The tables by the names of their ids, and the modules after them. None if they must be called."""
    found = {name: find(model, path) for name, path in paths.tables.items()}
    tables = {name: table for name, table in found.items() if table is not None}
    after = [module for module in (find(model, path) for path in paths.after) if module is not None]
    if container_refusal(model, paths.classes) or not (tables and all(map(is_tokenwise, after))):
        return None
    if any(map(as_dropout, after)):  # or a hook on a table, such as checkpointing's, would change its mask
        return None
    for table in tables.values():
        if not (is_plain(table, nn.Embedding) and is_ordinary(table.weight)):
            return None
        if table.max_norm is not None or table.sparse or table.scale_grad_by_freq:
            return None
    return tables, after


def find(module: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        module = getattr(module, name, None)
    return module


def attention_refusal(config: Any, causal: bool) -> Refusal | None:
    """For a layer of transformers, which reads its causality and its attention function from a config."""
    if getattr(config, "is_decoder", False):
        return Refusal("it is configured as a decoder (is_decoder)", is_lasting=True)
    if getattr(config, "is_causal", None) not in (None, causal):
        return Refusal("its config switches is_causal")
    if not _is_known_attention(name := config._attn_implementation):
        return Refusal(f"its attention function, {name!r}, is not transformers' own")
    return None


def attention_registries() -> list[dict[str, Callable[..., Any]]]:
    from transformers import masking_utils, modeling_utils

    registries = modeling_utils.ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    return [names for registry in registries for names in (registry._global_mapping, registry._local_mapping)]


def as_dense(module: object) -> Dense | None:
    is_known = is_plain(module, nn.Linear) and is_ordinary(module.weight) and is_ordinary(module.bias)
    return Dense(module.weight, module.bias) if is_known else None  # type: ignore[attr-defined]


def as_norm(module: Any) -> Norm | None:
    """A step that has no buffers yet."""
    name = _known_as(module)
    if (name not in _LAYER_NORMS and name not in _RMS_NORMS) or getattr(module, "_fast_norm", False):
        return None
    weight, bias, eps = (
        module.weight,
        getattr(module, "bias", None),
        getattr(module, _RMS_NORMS.get(name, "eps")),
    )
    shape = module.normalized_shape if hasattr(module, "normalized_shape") else weight.shape
    if len(shape) != 1 or eps is None or not (is_ordinary(weight) and is_ordinary(bias)):
        return None
    return Norm(("",), "", shape[0], weight, bias, eps, rms=name in _RMS_NORMS)


def as_activation(module: Any) -> str | None:
    """Its name for `ops.linear`."""
    if module is F.silu:
        return "silu"
    name = _known_as(module)
    if name == "torch.GELU" and module.approximate == "tanh":
        return "gelu_tanh"
    if name == "transformers.GELUActivation" and module.act is not F.gelu:
        return None
    return next((activation for activation, names in _ACTIVATIONS.items() if name in names), None)


def as_factor(module: Any) -> Tensor | None:
    """A layer scale's."""
    name = _known_as(module)
    factor = getattr(module, _LAYER_SCALES[name]) if name in _LAYER_SCALES else None
    return factor if is_ordinary(factor) else None


def as_dropout(module: Any) -> float | None:
    """Its rate, which is 0 for any module that hands its input on."""
    name = _known_as(module)
    if name == "torch.Dropout":
        return module.p if module.training else 0.0
    is_idle = name == "torch.Identity" or (name in _DROP_PATHS and not module.training)
    return 0.0 if is_idle else None


def is_tokenwise(module: Any) -> bool:
    """Whether nobody can tell if `module` is given only some of the tokens, in another shape."""
    name = _known_as(module)
    is_lora = name == "peft.Linear" and _is_lora(type(module)) and not getattr(module, "lora_variant", None)
    if not (is_lora or name in _TOKENWISE):
        return False
    if name == "torch.Linear":  # a quantized weight may take its input's scale from all the tokens
        return is_ordinary(module.weight)
    return all(is_tokenwise(child) for child in module.children())


def is_ordinary(tensor: Tensor | None) -> bool:
    """False for a subclass with arithmetic of its own, such as a quantized weight, or a sparse tensor."""
    if tensor is None or type(tensor) is WatchedParameter:
        return True
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return tensor.layout == torch.strided
    overrides = type(tensor).__torch_function__ is not nn.Parameter.__torch_function__
    return not (overrides or ops.computes_its_own_way(tensor))


def _known_as(module: Any) -> str:
    """Its package and class, or "" if they do not tell what it does."""
    is_known = isinstance(module, nn.Module) and is_plain(module, type(module))
    return _name_of(type(module)) if is_known else ""


@torch.compiler.assume_constant_result
def _name_of(kind: type) -> str:
    home = kind.__module__
    is_listed = getattr(sys.modules.get(home), kind.__name__, None) is kind and not home.startswith(
        "torch.ao"
    )
    return f"{home.partition('.')[0]}.{kind.__name__}" if is_listed else ""


@torch.compiler.assume_constant_result
def _is_lora(kind: type) -> bool:
    return kind.__module__ == "peft.tuners.lora.layer"


@torch.compiler.assume_constant_result
def _methods(kind: type) -> tuple[str, ...]:
    return source_of(kind).methods


@torch.compiler.assume_constant_result
def _is_known_attention(name: str | None) -> bool:
    functions = [names[name] for names in attention_registries() if name in names]
    return name in _ATTENTION_FUNCTIONS and all(is_from(("transformers", "vitfast"), f) for f in functions)
