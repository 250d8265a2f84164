"""The fused ops. Each checks its arguments, picks a back end, and is defined by a plain-PyTorch reference.

`__all__` is public. The other names here are for the rest of vitfast.
"""

from vitfast.ops._add_layer_norm.api import add_layer_norm
from vitfast.ops._add_layer_norm.passes import norm_backend, norm_backward, norm_forward
from vitfast.ops._attention.api import attention, attention_packed, attention_with_weights
from vitfast.ops._attention.sdpa import scaled_dot_product_attention
from vitfast.ops._attention.sequences import (
    Sequences,
    attend,
    attend_backward,
    attend_by_heads,
    attend_forward,
    attends_packed,
    attention_kernel,
    for_all_layers,
    has_attend_backward,
)
from vitfast.ops._backends import (
    KERNELS,
    FallbackWarning,
    announce_fallback,
    explain,
    extension,
    give_up_failed_kernels,
    has_kernel,
    interception,
    left_to_torch,
)
from vitfast.ops._checks import (
    autocast_dtype,
    autocast_to,
    check_flag,
    check_number,
    check_tensor,
    needs_grad,
    register_plain_parameter,
)
from vitfast.ops._digests import digest_of_entries, digest_of_layouts, digest_of_values, digest_of_versions
from vitfast.ops._forcing import backend
from vitfast.ops._gradient_mask.api import masked_grad_merge
from vitfast.ops._gradient_mask.mask import GradientMask
from vitfast.ops._linear.api import linear, model_linear
from vitfast.ops._linear.arena import Arena
from vitfast.ops._linear.packed import PRECISIONS, PackedWeight
from vitfast.ops._linear.passes import linear_backward, linear_forward
from vitfast.ops._linear.reference import ACTIVATIONS, through_activation
from vitfast.ops._nms.api import batched_nms, multiclass_nms, nms, nms_padded
from vitfast.ops._nms.conventions import CONVENTIONS
from vitfast.ops._nms.samples import clustered_boxes
from vitfast.ops._patch_embed.api import patch_embed
from vitfast.ops._program import steps
from vitfast.ops._program.kernel import PackedKernel
from vitfast.ops._program.native import NativeProgram, StaleProgram, native_obstacle
from vitfast.ops._program.steps import (
    Attention,
    Batch,
    Buffer,
    Call,
    Dense,
    Embed,
    Norm,
    Pick,
    Product,
    Rotate,
    Step,
    Stored,
    reads,
)
from vitfast.ops._selftest import run_checks
from vitfast.ops._signatures import signature
from vitfast.ops._torch_state import (
    StorageUsers,
    computes_its_own_way,
    float32_precision,
    may_read_values,
    owns_memory,
    without_subclass_functions,
)

__all__ = [
    "PackedWeight",
    "add_layer_norm",
    "attention",
    "attention_packed",
    "batched_nms",
    "linear",
    "masked_grad_merge",
    "multiclass_nms",
    "nms",
    "nms_padded",
    "patch_embed",
    "scaled_dot_product_attention",
]
