"""What the sweep tries: for each entry of the launch table, some work and other shapes to time it with."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from vitfast import ops
from vitfast._bench.work import with_gradients
from vitfast.ops._triton.table import AttentionTiles, NormTiles, ProductTiles

BF16, F32 = torch.bfloat16, torch.float32

Step = Callable[[], Any]  # an op, forward and backward


class Sweep(NamedTuple):
    kernels: tuple[str, ...]  # each tries every candidate, and is timed apart
    operands: str
    steps: Callable[[int, str, bool], dict[str, Step]]  # of a batch size, a device, and whether to be tiny
    candidates: list[Any]


def plain_attention(dtype: torch.dtype, batch: int, device: str, tiny: bool) -> dict[str, Step]:
    lengths = (3,) if tiny else (50, 197, 577) if dtype == BF16 else (197,)
    return {f"{length} tokens": _attention(dtype, device, batch, length) for length in lengths}


def masked_keys(batch: int, device: str, tiny: bool) -> dict[str, Step]:
    mask = _visible(batch, device)[:, None, None]
    return {"dropout": _attention(BF16, device, batch, 178, attn_mask=mask, dropout_p=0.1)}


def full_mask(batch: int, device: str, tiny: bool) -> dict[str, Step]:
    mask = _visible(batch, device)[:, None, None].expand(-1, 1, 178, -1).tril()
    return {"causal, with holes": _attention(BF16, device, batch, 178, attn_mask=mask)}


def packed(batch: int, device: str, tiny: bool) -> dict[str, Step]:
    offsets = torch.nn.functional.pad(torch.linspace(16, 128, batch).int().cumsum(0), (1, 0))
    attend = partial(ops.attention_packed, q_offsets=offsets.int().to(device), dropout_p=0.1)
    return {"packed": _step(attend, BF16, device, *[(int(offsets[-1]), 12, 64)] * 3)}


def learned_bias(batch: int, device: str, tiny: bool) -> dict[str, Step]:
    heads, length = (1, 3) if tiny else (12, 128)

    def attend(*tensors: torch.Tensor) -> torch.Tensor:
        return ops.attention(*(x.transpose(1, 2) for x in tensors[:3]), dropout_p=0.1, bias=tensors[3])

    shapes = *[(batch, length, heads, 64)] * 3, (1, heads, length, length)
    return {f"{length} tokens": _step(attend, BF16, device, *shapes)}


def patches(dtype: torch.dtype, batch: int, device: str, tiny: bool) -> dict[str, Step]:
    side, patch, features = (4, 2, 16) if tiny else (224, 16, 768)
    shapes = (batch, 3, side, side), (features, 3, patch, patch), (features,), (1, 1, features)
    positions = (1, 1 + (side // patch) ** 2, features)
    return {"ViT-B/16": _step(ops.patch_embed, dtype, device, *shapes, positions)}


def norms(batch: int, device: str, tiny: bool) -> dict[str, Step]:
    norm, rows = partial(ops.add_layer_norm, dropout_p=0.1), batch * (2 if tiny else 197)
    return {
        f"{width} wide": _step(norm, BF16, device, (rows, width), (rows, width), (width,), (width,))
        for width in ((16,) if tiny else (768, 1024))
    }


def _visible(batch: int, device: str) -> torch.Tensor:
    return (torch.rand(batch, 178) < 0.5).index_fill(1, torch.tensor(0), True).to(device)


def _attention(dtype: torch.dtype, device: str, batch: int, length: int, **options: Any) -> Step:
    def attend(*tensors: torch.Tensor) -> torch.Tensor:
        return ops.attention(*(x.transpose(1, 2) for x in tensors), **options)

    return _step(attend, dtype, device, *[(batch, length, 1 if device == "cpu" else 12, 64)] * 3)


def _step(op: Callable[..., Any], dtype: torch.dtype, device: str, *shapes: tuple[int, ...]) -> Step:
    inputs = [torch.randn(shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]
    return partial(with_gradients, op, inputs, torch.randn_like(op(*inputs)))


def _tiles(kind: type, *choices: tuple[Any, ...]) -> list[Any]:
    """Every combination. A choice that is a tuple sets several fields in a row."""
    return [
        kind(*(field for choice in chosen for field in (choice if isinstance(choice, tuple) else (choice,))))
        for chosen in product(*choices)
    ]


_ATTENTION = ("attention_forward", "attention_grad_q", "attention_grad_kv")
_PATCH_EMBED = ("patch_forward", "patch_grad_weight", "patch_grad_images")
_SHORT_STEPS = ((64, 16, 0), (64, 32, 0), (64, 32, 16), (64, 64, 16))

SWEEPS = {
    "attention": [
        Sweep(
            _ATTENTION,
            "half",
            partial(plain_attention, BF16),
            _tiles(AttentionTiles, (64,), (32, 64), (16,), (4,), (2, 3), (0, 128))
            + _tiles(AttentionTiles, (128,), (32, 64, 128), (16,), (4, 8), (3,)),
        ),
        Sweep(
            _ATTENTION,
            "half, key mask",
            masked_keys,
            _tiles(AttentionTiles, _SHORT_STEPS, (4,), ((2, 0), (3, 0), (3, 128), (5, 0)))[1:],
        ),
        Sweep(
            _ATTENTION,
            "half, dropout",
            packed,
            _tiles(AttentionTiles, _SHORT_STEPS, (4,), ((2, 0), (2, 128), (3, 0), (3, 168)))[1:],
        ),
        Sweep(
            _ATTENTION,
            "half, full mask",
            full_mask,
            _tiles(
                AttentionTiles, (64,), (16, 32, 64), (0,), (4,), ((1, 0), (2, 0), (3, 0), (3, 168), (5, 0))
            ),
        ),
        Sweep(
            _ATTENTION,
            "ieee",
            partial(plain_attention, F32),
            _tiles(AttentionTiles, ((32, 16), (32, 32), (64, 16), (64, 32), (64, 64)), (0,), (4,), (1, 2))
            + _tiles(AttentionTiles, (128,), (16, 32), (0,), (8,), (1, 2)),
        ),
    ],
    "patch_embed": [
        Sweep(
            _PATCH_EMBED,
            "half",
            partial(patches, BF16),
            _tiles(ProductTiles, ((128, 128), (128, 256), (256, 128)), (32, 64), (8,), (3, 4))
            + _tiles(ProductTiles, (128,), (128,), ((32, 4, 4), (64, 4, 3), (64, 4, 4))),
        ),
        Sweep(
            _PATCH_EMBED,
            "ieee",
            partial(patches, F32),
            _tiles(ProductTiles, (128,), ((64, 16, 4), (64, 32, 4), (128, 16, 8), (128, 32, 8)), (2, 3)),
        ),
    ],
    "add_layer_norm": [
        Sweep(
            ("norm_forward", "norm_backward"),
            "any",
            norms,
            _tiles(
                NormTiles, ((1024, 1), (1024, 2), (1024, 4), (2048, 2), (2048, 4), (4096, 8)), (1, 3), (4, 8)
            ),
        ),
    ],
    "attention_bias": [
        Sweep(
            ("attention_grad_bias",),
            "half",
            learned_bias,
            _tiles(AttentionTiles, ((32, 32), (64, 16), (64, 64)), (0,), (4,), (1, 2)),
        ),
    ],
}
