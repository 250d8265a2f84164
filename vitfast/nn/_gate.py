"""The one place that decides whether a kernel may stand in for a module.

It works from lists of what is known to be the same, by exact class and unpatched code. All else is called.
"""

import sys
from collections.abc import Mapping
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as torch_modules

from vitfast import ops
from vitfast.nn._unpatched import is_from, source_of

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
_NORMS = ("torch.LayerNorm", "timm.LayerNorm")
_LAYER_SCALES = {"timm.LayerScale": "gamma", "transformers.Dinov2LayerScale": "lambda1"}
_DROP_PATHS = ("timm.DropPath", "transformers.Dinov2DropPath")
_TOKENWISE = (
    *(name for names in _ACTIVATIONS.values() for name in names),
    *_NORMS,
    *_LAYER_SCALES,
    *(f"torch.{name}" for name in ("Linear", "Identity", "Dropout", "Tanh", "Sigmoid", "Mish", "RMSNorm")),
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
    return type(module) is kind and may_stand_in(kind) and not is_hooked(module)


@torch.compiler.assume_constant_result
def may_stand_in(kind: type) -> bool:
    return source_of(kind).is_original


def container_refusal(root: nn.Module, classes: Mapping[str, Any]) -> str | None:
    for path, choice in classes.items():
        module = find(root, path)
        kind = choice if isinstance(choice, type) else type(module) if type(module) in choice else choice[0]
        if not is_plain(module, kind):
            where = f"its `{path}`" if path else "it"
            if type(module) is not kind:
                return f"{where} is replaced by a {type(module).__name__}"
            return f"{where} is hooked" if may_stand_in(kind) else f"the code of {kind.__name__} is patched"
    return None


def find(module: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        module = getattr(module, name, None)
    return module


def attention_refusal(config: Any) -> str | None:
    """For a layer of transformers, which looks its attention function up by name at each call."""
    if getattr(config, "is_causal", False) or getattr(config, "is_decoder", False):
        return "it is configured as a decoder (is_decoder, is_causal)"
    name = config._attn_implementation
    return (
        None if _is_known_attention(name) else f"its attention function, {name!r}, is not transformers' own"
    )


def attention_registries() -> list[dict[str, Any]]:
    from transformers import masking_utils, modeling_utils

    registries = modeling_utils.ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    return [names for registry in registries for names in (registry._global_mapping, registry._local_mapping)]


def as_dense(module: Any) -> ops.Dense | None:
    return ops.Dense(module.weight, module.bias) if is_plain(module, nn.Linear) else None


def as_norm(module: Any) -> ops.Norm | None:
    if _known_as(module) in _NORMS and len(module.normalized_shape) == 1:
        return (
            None if getattr(module, "_fast_norm", False) else ops.Norm(module.weight, module.bias, module.eps)
        )
    return None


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
    return getattr(module, _LAYER_SCALES[name]) if name in _LAYER_SCALES else None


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
    # A quantized weight may take its input's scale from all the tokens.
    if name == "torch.Linear" and type(module.weight) not in (nn.Parameter, Tensor):
        return not ops.may_read_values(module.weight)
    return all(is_tokenwise(child) for child in module.children())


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
