"""DINOv2 with registers, which are more tokens before the patches."""

from transformers.models.dinov2_with_registers import modeling_dinov2_with_registers as original

from vitfast._families.dinov2 import LikeDinov2, dinov2_adapter


class Dinov2WithRegistersModel(LikeDinov2, original.Dinov2WithRegistersModel):
    _adapter = dinov2_adapter(original, "Dinov2WithRegisters")
