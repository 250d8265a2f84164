"""The launch table: each kernel's tile shape, by architecture. Nothing is tuned at run time.

`make gpu-check` times other shapes beside these, and prints the fastest in the form used here.
"""

from typing import Any, NamedTuple

import torch

from vitfast.ops._torch_state import float32_precision


class AttentionTiles(NamedTuple):
    owned: int  # the queries, or keys, whose results a program writes
    streamed: int  # the keys, or queries, that it takes in at each step
    edge: int  # a narrower last step for a short remainder; 0 for none
    warps: int
    stages: int  # what a step loads through a list or a flag takes two to be prefetched once
    registers: int = 0  # a cap for each thread, so that more programs fit; 0 for none


class ProductTiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class NormTiles(NamedTuple):
    elements: int  # as many whole rows as fit, and at least one
    warps: int
    stages: int = 1
    waves: int = 1  # backward's programs for each multiprocessor


# By kernel, and operands with a variant if it has tiles of its own. "half" is float16 or bf16; "tf32" and
# "ieee" are float32, as torch is set; "wide" is for heads wider than 64.
# These serve any architecture, so they fit the 99 KB of shared memory that consumer cards have.
COMMON: dict[tuple[str, str], Any] = {
    ("attention_forward", "half"): AttentionTiles(64, 64, 16, 4, 3),
    ("attention_forward", "half, key mask"): AttentionTiles(64, 64, 16, 4, 5),
    ("attention_forward", "half, full mask"): AttentionTiles(64, 32, 0, 4, 5),
    ("attention_forward", "half wide"): AttentionTiles(64, 32, 16, 4, 3),
    ("attention_forward", "tf32"): AttentionTiles(64, 32, 0, 4, 2),
    ("attention_forward", "ieee"): AttentionTiles(64, 32, 0, 4, 2),
    ("attention_forward", "ieee wide"): AttentionTiles(32, 16, 0, 4, 1),
    ("attention_grad_q", "half"): AttentionTiles(64, 32, 16, 4, 3),
    ("attention_grad_q", "half, key mask"): AttentionTiles(64, 32, 16, 4, 5),
    ("attention_grad_q", "half, full mask"): AttentionTiles(64, 32, 0, 4, 5),
    ("attention_grad_q", "half wide"): AttentionTiles(64, 32, 0, 4, 2),
    ("attention_grad_q", "tf32"): AttentionTiles(32, 32, 0, 4, 1),
    ("attention_grad_q", "ieee"): AttentionTiles(32, 16, 0, 4, 1),
    ("attention_grad_q", "ieee wide"): AttentionTiles(16, 16, 0, 4, 1),
    ("attention_grad_kv", "half"): AttentionTiles(64, 32, 16, 4, 3),
    ("attention_grad_kv", "half, full mask"): AttentionTiles(64, 16, 0, 4, 3),
    ("attention_grad_kv", "half wide"): AttentionTiles(32, 32, 0, 4, 2),
    ("attention_grad_kv", "tf32"): AttentionTiles(32, 32, 0, 4, 2),
    ("attention_grad_kv", "ieee"): AttentionTiles(32, 16, 0, 4, 1),
    ("attention_grad_kv", "ieee wide"): AttentionTiles(16, 16, 0, 4, 1),
    ("attention_grad_bias", "half"): AttentionTiles(64, 32, 0, 4, 2),
    ("attention_grad_bias", "half wide"): AttentionTiles(32, 32, 0, 4, 1),
    ("attention_grad_bias", "tf32"): AttentionTiles(32, 16, 0, 4, 1),
    ("attention_grad_bias", "ieee"): AttentionTiles(16, 16, 0, 4, 1),
    ("patch_forward", "half"): ProductTiles(128, 128, 32, 8, 4),
    ("patch_forward", "tf32"): ProductTiles(128, 128, 16, 8, 3),
    ("patch_forward", "ieee"): ProductTiles(128, 64, 32, 8, 2),
    ("patch_grad_weight", "half"): ProductTiles(128, 128, 32, 8, 4),
    ("patch_grad_weight", "tf32"): ProductTiles(128, 128, 16, 8, 3),
    ("patch_grad_weight", "ieee"): ProductTiles(128, 64, 32, 8, 2),
    ("patch_grad_images", "half"): ProductTiles(128, 128, 32, 8, 4),
    ("patch_grad_images", "tf32"): ProductTiles(128, 128, 16, 8, 3),
    ("patch_grad_images", "ieee"): ProductTiles(128, 64, 32, 8, 2),
    ("norm_forward", "any"): NormTiles(2048, 4),
    ("norm_backward", "any"): NormTiles(2048, 4, 3, 3),
}

# Where an architecture differs. From sm_90 on, the fastest tensor-core instructions need 64 rows.
OVERRIDES: dict[int, dict[tuple[str, str], Any]] = {
    90: {
        ("attention_forward", "half, dropout"): AttentionTiles(64, 32, 16, 4, 3),
        ("attention_grad_q", "half, dropout"): AttentionTiles(64, 32, 16, 4, 3),
        ("attention_grad_kv", "half, dropout"): AttentionTiles(64, 16, 0, 4, 3),
        ("attention_grad_kv", "half, full mask"): AttentionTiles(64, 32, 0, 4, 3),
        ("attention_grad_q", "half"): AttentionTiles(64, 64, 16, 4, 3),
        ("attention_grad_q", "half wide"): AttentionTiles(64, 32, 16, 4, 2),
        ("attention_grad_kv", "half wide"): AttentionTiles(64, 16, 0, 4, 2),
        ("patch_forward", "half"): ProductTiles(128, 128, 64, 8, 3),
        ("patch_grad_weight", "half"): ProductTiles(128, 128, 64, 8, 3),
        ("patch_grad_images", "half"): ProductTiles(128, 128, 64, 8, 3),
    },
    100: {
        ("attention_grad_kv", "half, full mask"): AttentionTiles(64, 32, 0, 4, 3),
        ("attention_grad_kv", "half wide"): AttentionTiles(64, 16, 0, 4, 2),
    },
}

# Where attention with no mask and heads 64 wide was measured to beat torch's, both with and without
# gradients: the longest such sequence, by architecture, operands and whether tokens are packed. Anywhere
# else, models leave such attention to SDPA, or if it is packed to torch's flash kernel.
LONGEST_WIN: dict[tuple[int, str, bool], int] = {}


def tiles_for(kernel: str, operands: str, architecture: int, variant: str = "") -> Any:
    """The most particular entry that there is."""
    for key in (f"{operands}, {variant}", operands, operands.removesuffix(" wide")):
        if tiles := OVERRIDES.get(architecture, COMMON).get((kernel, key)) or COMMON.get((kernel, key)):
            return tiles
    raise KeyError((kernel, operands))


def beats_torch(device: torch.device, dtype: torch.dtype, width: int, keys: int, packed: bool) -> bool:
    if not LONGEST_WIN or width != 64:
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return keys <= LONGEST_WIN.get((10 * major + minor, operands_of(dtype), packed), 0)


def operands_of(dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "half"
    return "tf32" if float32_precision() == "tf32" else "ieee"


def precision_of(dtype: torch.dtype) -> str:
    """For `tl.dot`. Three TF32 products, of each value's high and low parts, keep float32's accuracy."""
    return "tf32x3" if operands_of(dtype) == "ieee" else "tf32"
