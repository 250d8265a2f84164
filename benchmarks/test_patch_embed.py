"""Patch embedding."""

from functools import partial

import pytest
import torch

from benchmarks.peers import eager_and_compiled
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, gpu, skip_emulated_bf16
from vitfast import ops
from vitfast._bench.work import conv_cat_add, with_gradients


@pytest.mark.parametrize(
    ("batch", "patch", "dtype", "backward", "reach"),
    [
        cpu(8, 16, F32, False, 1.3),
        cpu(8, 16, BF16, False, None),
        cpu(1, 16, F32, False, None),
        cpu(8, 14, F32, False, None),
        cpu(8, 16, F32, True, None),
        gpu(256, 16, BF16, False, 1.5),
        gpu(256, 16, BF16, True, None),
    ],
)
def test_patch_embed(race, device, tiny, batch, patch, dtype, backward, reach):
    skip_emulated_bf16(dtype, device, tiny)
    count, side, width = (1, 2 * patch, 16) if tiny else (batch, 224, 768)
    tokens = 1 + (side // patch) ** 2
    shapes = (count, 3, side, side), (width, 3, patch, patch), (width,), (1, 1, width), (1, tokens, width)
    images, *parameters = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    inputs = [images, *(parameter.requires_grad_(backward) for parameter in parameters)]
    upstream = torch.randn(count, tokens, width, dtype=dtype, device=device)

    def work(embed):
        return partial(with_gradients, embed, inputs, upstream) if backward else partial(embed, *inputs)

    peers = eager_and_compiled("conv + cat + add", conv_cat_add, device, on_cpu=bool(reach) and not tiny)
    race(
        f"{'Forward + backward' if backward else 'Forward'}, {batch} x 3 x 224 x 224 to 768, patch {patch}, "
        + SHORT_NAMES[dtype],
        work(ops.patch_embed),
        {name: work(peer) for name, peer in peers.items()},
        reach=reach,
        flops=((4 if backward else 2) * images.numel() * width, dtype),
    )
