"""The fused ops. Each checks its arguments, picks a back end, and is defined by a plain-PyTorch reference."""

from vitfast.ops._add_layer_norm.api import add_layer_norm
from vitfast.ops._attention.api import attention, attention_packed
from vitfast.ops._gradient_mask.api import masked_grad_merge
from vitfast.ops._nms.api import batched_nms, multiclass_nms, nms, nms_padded
from vitfast.ops._patch_embed.api import patch_embed

__all__ = [
    "add_layer_norm",
    "attention",
    "attention_packed",
    "batched_nms",
    "masked_grad_merge",
    "multiclass_nms",
    "nms",
    "nms_padded",
    "patch_embed",
]
