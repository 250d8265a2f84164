"""Moves live transformers and timm models onto the fused encoder, and freezes them for inference."""

import importlib
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from vitfast._padding_readers import padding_readers
from vitfast.nn import PRECISIONS, DropIn, Encoder, Fused, adopt, encoder_of, mark_frozen
from vitfast.ops import announce_fallback, check_flag, interception

Model = TypeVar("Model", bound=nn.Module)

# For each file of models, the module with their drop-ins under the same names, imported when it is met.
_CORE_FAMILIES = {
    "modeling_bert": "vitfast.bert._models",
    "modeling_vit": "vitfast.vit._models",
    "vision_transformer": "vitfast._families.timm",
}
_DECLARED = sorted({file.stem for file in Path(__file__).parent.glob("_families/[!_]*.py")} - {"timm"})
_FAMILIES = {f"modeling_{name}": f"vitfast._families.{name}" for name in _DECLARED} | _CORE_FAMILIES


class _Finding(NamedTuple):
    module: nn.Module
    drop_in: Any
    refusal: str | None

    @property
    def is_core(self) -> bool:
        return self.drop_in.__module__ in _CORE_FAMILIES.values()


def fuse(model: Model, *, skip_padding: bool | None = None) -> Model:
    """Run every encoder of a supported family in `model` on vitfast, in place.

    The parameters stay the same objects under the same names, so an optimizer that exists goes on working.

    Args:
        model: a transformers or timm model, under any head, or a module that holds one.
        skip_padding: whether later calls do no work on padded positions, and give zeros there. None leaves
            it as it is, which at first is False.

    Returns:
        `model`.

    Raises:
        ValueError: there is nothing to fuse, or a variant cannot be reproduced. Nothing has changed then.
    """
    findings = _survey(model, skip_padding)
    # A variant of BERT or ViT is an error. One of another family only warns if some encoder can be fused.
    has_encoder = any(hasattr(kind, "_adapter") and not refusal for _, kind, refusal in findings)
    for finding in findings:
        if finding.refusal and (finding.is_core or not has_encoder):
            raise ValueError(finding.refusal)
    if not findings:
        raise ValueError(_nothing_known(model))
    _adopt_all(model, findings, skip_padding)
    return model


def freeze(
    model: Model, *, precision: str | None = None, skip_padding: bool | None = None, cuda_graphs: bool = False
) -> Model:
    """Fuse a model and prepare it for inference, in place. `unfreeze` undoes it.

    The model goes into eval mode and stops asking for gradients. On a CPU, the weights of its layers, or of
    the detector's convolutions, are packed at once beside the originals, and then all run in one native
    call. Classes of layers, parameter names and checkpoints stay as they are.

    Args:
        model: any module. One with no supported encoder only changes mode, with a warning.
        precision: of the layers' products. None is the weights' own, or autocast's, and "float32" overrides
            both. "bfloat16" and "int8", which is for a CPU only, are faster and change the answers a little:
            see docs/precision.md.
        skip_padding: as for `fuse`.
        cuda_graphs: on a GPU, replay the layers from a CUDA graph, for small batches.

    Returns:
        `model`.
    """
    findings = _survey(model, skip_padding)
    check_flag("cuda_graphs", cuda_graphs)
    _check_precision(model, precision)
    is_narrow = precision in ("bfloat16", "int8")
    if is_narrow and (refusal := next((finding.refusal for finding in findings if finding.refusal), None)):
        raise ValueError(refusal)
    if not findings and not any(
        _has_encoder(module) or _is_ours(module, "_freeze") for module in model.modules()
    ):
        if is_narrow:
            raise ValueError(f"nothing can run in {precision}: {_nothing_known(model)}")
        announce_fallback(f"freeze has nothing to speed up: {_nothing_known(model)}")
    _adopt_all(model, findings, skip_padding)
    mark_frozen(model, precision, cuda_graphs)
    modules: list[Any] = [] if interception() else list(model.modules())
    for module in modules:
        if _has_encoder(module):
            encoder = encoder_of(module)
            encoder.packed_weights(encoder.like)
        if _is_ours(module, "_freeze"):
            module._freeze()
    return model


def _check_precision(model: nn.Module, precision: str | None) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    for parameter in (parameter for parameter in model.parameters() if not parameter.is_cpu):
        if precision == "int8":
            raise ValueError(
                f"precision 'int8' has a kernel for the CPU only, but the model is on {parameter.device}"
            )
        if precision == "float32" and parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise ValueError(
                f"on {parameter.device}, precision 'float32' needs float32 weights: call model.float()"
            )


def _survey(model: nn.Module, skip_padding: bool | None) -> list[_Finding]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if skip_padding is not None:
        check_flag("skip_padding", skip_padding)
    findings = []
    for module in model.modules():
        if (kind := next(filter(None, map(_drop_in_of, type(module).__mro__)), None)) is None:
            continue
        variant = _variant(module, kind)
        if variant is None or hasattr(kind, "_adapter"):  # a head may as well stay, and call a fused base
            refusal = variant and f"cannot fuse this {type(module).__name__}: it {variant}"
            findings.append(_Finding(module, kind, refusal))
    return findings


def _drop_in_of(kind: type) -> Any:
    is_known = kind.__module__.startswith(("transformers.models.", "timm.models."))
    family = _FAMILIES.get(kind.__module__.rpartition(".")[2]) if is_known else None
    found = family and getattr(importlib.import_module(family), kind.__name__, None)
    return found if getattr(found, "_original", None) is kind else None


def _variant(module: nn.Module, kind: Any) -> str | None:
    """What the model has that no declaration has a word for. Hooks and patches come and go, and only warn."""
    if type(module) is not kind._original and not isinstance(module, kind):
        return f"is a subclass of {kind._original.__name__}"
    config = getattr(module, "config", None)
    if getattr(config, "is_decoder", False) and getattr(kind, "_heeds_is_decoder", True):
        return "is a decoder (is_decoder)"
    refusals = (
        []
        if issubclass(kind, DropIn)
        else [layer.refusal for layer in Encoder(module, kind._adapter).refused]
    )
    return next((f"has a layer where {refusal.reason}" for refusal in refusals if refusal.is_lasting), None)


def _adopt_all(model: nn.Module, findings: list[_Finding], skip_padding: bool | None) -> None:
    for finding in findings:
        if finding.refusal:
            announce_fallback(finding.refusal)
    for module, kind, refusal in findings:
        if not refusal and not isinstance(module, kind):
            adopt(module, kind)
    if skip_padding is None:
        return
    readers = padding_readers(model) if skip_padding else {}
    for module in model.modules():
        if _is_ours(module, "_skip_padding"):
            vars(module)["_skip_padding"] = skip_padding and module not in readers
            if module in readers:
                announce_fallback(f"padding is left in for a {type(module).__name__}: {readers[module]}")


def _has_encoder(module: nn.Module) -> bool:
    return isinstance(module, Fused) or _is_ours(module, "_adapter")


def _is_ours(module: nn.Module, attribute: str) -> bool:
    return any(
        kind.__module__.startswith("vitfast.") and attribute in vars(kind) for kind in type(module).__mro__
    )


def _nothing_known(model: nn.Module) -> str:
    inner = [module for module in model.modules() if hasattr(getattr(module, "config", None), "model_type")]
    name = type(model).__name__
    name += f", with its {type(inner[0]).__name__}," if inner and inner[0] is not model else ""
    known = ", ".join(_DECLARED)
    return f"{name} holds no encoder that vitfast knows: timm's VisionTransformer, or transformers' {known}"
