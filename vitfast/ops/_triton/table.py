"""The launch table: each kernel's tile shape, by architecture. Nothing is tuned at run time.

`make gpu-check` times other shapes beside these, and prints the fastest in the form used here.
"""

from typing import Any, NamedTuple

import torch


class AttentionTiles(NamedTuple):
    owned: int  # the queries, or keys, whose results a program writes
    streamed: int  # the keys, or queries, that it takes in at each step
    edge: int  # a narrower last step for a short remainder; 0 for none
    warps: int
    stages: int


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


# By kernel and operands. "half" is float16 or bf16, and "wide" is that with heads wider than 64.
# These serve any architecture, so they fit the 99 KB of shared memory that consumer cards have.
COMMON: dict[tuple[str, str], Any] = {
    ("attention_forward", "half"): AttentionTiles(64, 64, 16, 4, 3),
    ("attention_forward", "wide"): AttentionTiles(64, 32, 16, 4, 3),
    ("attention_forward", "tf32"): AttentionTiles(64, 32, 0, 4, 2),
    ("attention_forward", "ieee"): AttentionTiles(32, 16, 0, 4, 2),
    ("attention_grad_q", "half"): AttentionTiles(64, 32, 16, 4, 3),
    ("attention_grad_q", "wide"): AttentionTiles(64, 32, 0, 4, 2),
    ("attention_grad_q", "tf32"): AttentionTiles(32, 32, 0, 4, 1),
    ("attention_grad_q", "ieee"): AttentionTiles(16, 16, 0, 4, 2),
    ("attention_grad_kv", "half"): AttentionTiles(64, 32, 16, 4, 3),
    ("attention_grad_kv", "wide"): AttentionTiles(32, 32, 0, 4, 2),
    ("attention_grad_kv", "tf32"): AttentionTiles(32, 32, 0, 4, 2),
    ("attention_grad_kv", "ieee"): AttentionTiles(16, 16, 0, 4, 1),
    ("patch_forward", "half"): ProductTiles(128, 128, 32, 8, 4),
    ("patch_forward", "tf32"): ProductTiles(128, 128, 16, 8, 3),
    ("patch_forward", "ieee"): ProductTiles(64, 64, 16, 4, 2),
    ("patch_grad_weight", "half"): ProductTiles(128, 128, 32, 8, 4),
    ("patch_grad_weight", "tf32"): ProductTiles(128, 128, 16, 8, 3),
    ("patch_grad_weight", "ieee"): ProductTiles(64, 64, 16, 4, 2),
    ("patch_grad_images", "half"): ProductTiles(128, 128, 32, 8, 4),
    ("patch_grad_images", "tf32"): ProductTiles(128, 128, 16, 8, 3),
    ("patch_grad_images", "ieee"): ProductTiles(64, 64, 16, 4, 2),
    ("norm_forward", "any"): NormTiles(2048, 4),
    ("norm_backward", "any"): NormTiles(2048, 4, 3, 3),
}

# Where an architecture differs. From sm_90 on, the fastest tensor-core instructions need 64 rows.
OVERRIDES: dict[int, dict[tuple[str, str], Any]] = {
    90: {
        ("attention_grad_q", "half"): AttentionTiles(64, 64, 16, 4, 3),
        ("attention_grad_q", "wide"): AttentionTiles(64, 32, 16, 4, 2),
        ("attention_grad_kv", "wide"): AttentionTiles(64, 16, 0, 4, 2),
        ("patch_forward", "half"): ProductTiles(128, 128, 64, 8, 3),
        ("patch_grad_weight", "half"): ProductTiles(128, 128, 64, 8, 3),
        ("patch_grad_images", "half"): ProductTiles(128, 128, 64, 8, 3),
    },
    100: {("attention_grad_kv", "wide"): AttentionTiles(64, 16, 0, 4, 2)},
}


def tiles_for(kernel: str, operands: str, architecture: int) -> Any:
    return OVERRIDES.get(architecture, COMMON).get((kernel, operands)) or COMMON[kernel, operands]


def operands_of(dtype: torch.dtype) -> str:
    """How a matrix product reads `dtype`: "half", or for float32 "tf32" or "ieee" as torch is set."""
    if dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
