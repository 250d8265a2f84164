"""Moves a live transformers or timm model onto the fused encoder."""

import functools
import importlib
from collections.abc import Callable
from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)

# For each class that can be fused, the module that knows how. Neither library is imported until it is met.
_ADAPTERS = {
    "transformers.models.bert.modeling_bert.BertPreTrainedModel": "vitfast.bert._fuse",
    "transformers.models.vit.modeling_vit.ViTPreTrainedModel": "vitfast.vit._fuse",
    "timm.models.vision_transformer.VisionTransformer": "vitfast.vit._timm",
}


def fuse(model: Model) -> Model:
    """Run every transformers ViT or BERT, and every timm `VisionTransformer`, in `model` on vitfast.

    It works in place and returns `model`. The parameters stay the same objects under the same names, so an
    optimizer that exists already goes on working.

    Raises:
        ValueError: there is nothing to fuse, or a variant cannot be reproduced. Nothing has changed then.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    steps: list[Callable[[], None]] = []
    for module in model.modules():
        for kind in type(module).__mro__:
            if name := _ADAPTERS.get(f"{kind.__module__}.{kind.__name__}"):
                adapter = importlib.import_module(name)
                if (target := adapter.fused_class(module)) is not None:
                    steps.append(functools.partial(adapter.adopt, module, target))
    if not steps:
        raise ValueError(
            f"{type(model).__name__} holds no transformers ViT or BERT, and no timm VisionTransformer"
        )
    for step in steps:
        step()
    return model
