"""Which of transformers' ViT modules `vitfast.fuse` takes over."""

from typing import Any

from vitfast.nn._drop_in import adopt, drop_in_for
from vitfast.vit._models import ViTForImageClassification, ViTModel

__all__ = ["adopt", "fused_class"]


def fused_class(module: Any) -> type | None:
    return drop_in_for(module, ViTModel, [ViTForImageClassification])
