"""Vision transformers: drop-ins for transformers' classes, and vit-pytorch's keyword model."""

from transformers import ViTConfig

from vitfast.vit._classifier import Classifier
from vitfast.vit._commands import Commands
from vitfast.vit._keyword import ViT
from vitfast.vit._models import ViTForImageClassification, ViTModel
from vitfast.vit._pooled import PooledClassifier

__all__ = ["ViT", "ViTConfig", "ViTForImageClassification", "ViTModel"]
