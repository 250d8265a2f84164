"""ViT-BERT (arXiv 2112.07074): one encoder for images and for text, pre-trained on both, unpaired."""

from vitfast.vit_bert._commands import Commands
from vitfast.vit_bert._config import ViTBertConfig
from vitfast.vit_bert._distillation import ImageTeacher, TextTeacher, distillation_loss
from vitfast.vit_bert._masking import IterativeMasking
from vitfast.vit_bert._model import ViTBert, ViTBertOutput

__all__ = [
    "ImageTeacher",
    "IterativeMasking",
    "TextTeacher",
    "ViTBert",
    "ViTBertConfig",
    "ViTBertOutput",
    "distillation_loss",
]
