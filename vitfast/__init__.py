"""Fused kernels and drop-in models for short-sequence vision and vision-language encoders."""

from vitfast import ops
from vitfast._fuse import fuse
from vitfast.nn._freeze import freeze
from vitfast.ops import FallbackWarning, GradientMask, backend

__all__ = ["FallbackWarning", "GradientMask", "__version__", "backend", "freeze", "fuse", "ops"]

__version__ = "0.1.0"
