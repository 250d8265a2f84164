"""Moves live transformers and timm models onto the fused encoder, and freezes them for inference."""

import importlib
from typing import Any, TypeVar

from torch import nn

from vitfast.nn import DropIn, Plan, adopt, mark_frozen
from vitfast.ops import PRECISIONS, announce_fallback

Model = TypeVar("Model", bound=nn.Module)

# For each file of models, the module with their drop-ins under the same names, imported when it is met.
_CORE_FAMILIES = {
    "transformers.models.bert.modeling_bert": "vitfast.bert._models",
    "transformers.models.vit.modeling_vit": "vitfast.vit._models",
    "timm.models.vision_transformer": "vitfast.vit._timm",
}
_FURTHER = (
    "clip",
    "deit",
    "dinov2",
    "distilbert",
    "electra",
    "modernbert",
    "mpnet",
    "roberta",
    "siglip",
    "xlm_roberta",
)
_FAMILIES = _CORE_FAMILIES | {
    f"transformers.models.{name}.modeling_{name}": f"vitfast._families.{name}" for name in _FURTHER
}


def fuse(model: Model, *, skip_padding: bool = False) -> Model:
    """Run every encoder of a supported family in `model` on vitfast, in place.

    The parameters stay the same objects under the same names, so an optimizer that exists goes on working.

    Args:
        model: a transformers or timm model, under any head, or a module that holds one.
        skip_padding: every later call does no work on padded positions, and gives zeros there.

    Returns:
        `model`.

    Raises:
        ValueError: there is nothing to fuse, or a variant cannot be reproduced. Nothing has changed then.
    """
    adoptions, refusals = _survey(model)
    # A BERT or ViT is fused even beside a variant of some other family.
    has_core = any(_FAMILIES[kind._original.__module__] in _CORE_FAMILIES.values() for _, kind in adoptions)
    for is_core, refusal in refusals:
        if is_core or not has_core:
            raise ValueError(refusal)
    if not adoptions:
        raise ValueError(
            f"{type(model).__name__} holds no encoder that vitfast knows: timm's VisionTransformer, "
            f"or transformers' bert, vit, {', '.join(_FURTHER)}"
        )
    _adopt_all(adoptions, refusals)
    for module, _ in adoptions if skip_padding else ():
        module._skip_padding = True
    return model


def freeze(model: Model, *, precision: str | None = None, cuda_graphs: bool = False) -> Model:
    """Fuse a model and prepare it for inference, in place. `unfreeze` undoes it.

    The model goes into eval mode and stops asking for gradients. On a CPU, its first call packs the layers'
    weights, beside the originals, and all its layers then run in one native call. The detector folds its
    batch norms. Classes of layers, parameter names and checkpoints stay as they are.

    Args:
        model: any module. One with no supported encoder only changes mode.
        precision: of the layers' products. None is the weights' own, or autocast's. "bfloat16" and "int8",
            which is for a CPU only, are faster and change the answers a little: see docs/precision.md.
        cuda_graphs: on a GPU, replay the layers from a CUDA graph, for small batches.

    Returns:
        `model`.
    """
    adoptions, refusals = _survey(model)
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    if precision == "int8" and (device := next((p.device for p in model.parameters() if not p.is_cpu), None)):
        raise ValueError(f"precision 'int8' has a kernel for the CPU only, but the model is on {device}")
    folding: list[Any] = [module for module in model.modules() if _folds_weights(module)]
    if precision and refusals:
        raise ValueError(refusals[0][1])
    has_encoder = adoptions or any(hasattr(type(module), "_adapter") for module in model.modules())
    if precision and not (has_encoder or (folding and precision == "bfloat16")):
        raise ValueError(f"{type(model).__name__} holds no encoder that vitfast can run in {precision}")
    _adopt_all(adoptions, refusals)
    mark_frozen(model, precision, cuda_graphs)
    for module in folding:
        module._freeze()
    return model


def _survey(model: nn.Module) -> tuple[list[tuple[Any, Any]], list[tuple[bool, str]]]:
    """Each module with its drop-in class, and each refusal with whether it is of a core family."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    adoptions, refusals = [], []
    for module in model.modules():
        original = next((kind for kind in type(module).__mro__ if _drop_in_of(kind)), None)
        if original is None:
            continue
        kind = _drop_in_of(original)
        is_exact = type(module) is original or isinstance(module, kind)
        if not hasattr(kind, "_adapter"):  # a head, which may as well stay as it is and call a fused base
            variant = None if is_exact and not getattr(module.config, "is_decoder", False) else ""
        else:
            variant = _variant(module, kind) if is_exact else f"is a subclass of {original.__name__}"
        if variant is None:
            adoptions.append((module, type(module) if isinstance(module, kind) else kind))
        elif variant:
            refusals.append(
                (
                    original.__module__ in _CORE_FAMILIES,
                    f"cannot fuse this {type(module).__name__}: it {variant}",
                )
            )
    return adoptions, refusals


def _drop_in_of(kind: type) -> Any:
    family = _FAMILIES.get(kind.__module__)
    found = family and getattr(importlib.import_module(family), kind.__name__, None)
    return found if getattr(found, "_original", None) is kind else None


def _variant(module: Any, kind: Any) -> str | None:
    """What the model has that a plan has no word for. Hooks and patches come and go, and only warn."""
    if getattr(getattr(module, "config", None), "is_decoder", False):
        return "is a decoder (is_decoder)"
    if issubclass(kind, DropIn):
        return None
    reasons = (layer.reason for layer in Plan(module, kind._adapter).refused)
    return next(
        (
            f"has a layer where {reason}"
            for reason in reasons
            if "hooked" not in reason and "patched" not in reason
        ),
        None,
    )


def _adopt_all(adoptions: list[tuple[Any, Any]], refusals: list[tuple[bool, str]]) -> None:
    for _, refusal in refusals:
        announce_fallback(refusal)
    for module, kind in adoptions:
        adopt(module, kind)


def _folds_weights(module: nn.Module) -> bool:
    return any(
        kind.__module__.startswith("vitfast.") and "_freeze" in vars(kind) for kind in type(module).__mro__
    )
