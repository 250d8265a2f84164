"""Fused kernels and drop-in models for short-sequence vision and vision-language encoders."""

from vitfast import _old_files, ops
from vitfast._attention_interface import register_attention
from vitfast._fuse import freeze, fuse
from vitfast.nn import explain, unfreeze
from vitfast.ops import FallbackWarning, GradientMask, backend

__all__ = [
    "FallbackWarning",
    "GradientMask",
    "__version__",
    "backend",
    "explain",
    "freeze",
    "fuse",
    "ops",
    "register_attention",
    "unfreeze",
]

__version__ = "0.1.0"
