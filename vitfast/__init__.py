"""Fused kernels and drop-in models for short-sequence vision and vision-language encoders."""

from vitfast import ops
from vitfast.ops._backends import FallbackWarning, backend

__all__ = ["FallbackWarning", "__version__", "backend", "ops"]

__version__ = "0.1.0"
