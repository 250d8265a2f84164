"""Fused kernels and drop-in models for short-sequence vision and vision-language encoders."""

from vitfast import ops
from vitfast._fuse import fuse
from vitfast.nn._freeze import freeze
from vitfast.ops._backends import FallbackWarning, backend
from vitfast.ops._gradient_mask.mask import GradientMask

__all__ = ["FallbackWarning", "GradientMask", "__version__", "backend", "freeze", "fuse", "ops"]

__version__ = "0.1.0"
