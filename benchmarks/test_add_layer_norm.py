"""Bias + dropout + residual + LayerNorm."""

from functools import partial

import pytest
import torch
from torch.nn.functional import dropout, layer_norm

from benchmarks.peers import eager_and_compiled
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, gpu
from vitfast import ops
from vitfast._bench.measure import assert_agree
from vitfast._bench.work import with_gradients


def fused(x, residual, weight, bias, x_bias, p):
    return ops.add_layer_norm(x, residual, weight, bias, x_bias=x_bias, dropout_p=p)


def unfused(x, residual, weight, bias, x_bias, p):
    return layer_norm(dropout(x + x_bias, p) + residual, x.shape[1:], weight, bias)


@pytest.mark.parametrize(
    ("rows", "dtype", "training", "reach"),
    [
        cpu(1576, F32, False, 1),
        cpu(1576, F32, True, None),
        cpu(1576, BF16, True, None),
        gpu(50000, BF16, True, 1),
    ],
)
def test_add_layer_norm(race, device, tiny, rows, dtype, training, reach):
    shapes = [(4 if tiny else rows, 768)] * 2 + [(768,)] * 3
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=training) for shape in shapes]
    upstream = torch.randn_like(inputs[0])

    def step(norm, p=0.1):
        return with_gradients(partial(norm, p=p), inputs, upstream) if training else norm(*inputs, p=0.0)

    def in_float32(*tensors, p):  # eager's bf16 sums down a column lose more than the tolerance
        return unfused(*(x.float() for x in tensors), p).to(dtype)

    peers = eager_and_compiled("torch", unfused, device, on_cpu=not tiny)
    race(
        f"{'Forward + backward, dropout 0.1' if training else 'Forward'}, {rows} x 768, {SHORT_NAMES[dtype]}",
        partial(step, fused),
        {name: partial(step, peer) for name, peer in peers.items()},
        reach=reach,
        traffic=(8 if training else 3) * upstream.nbytes,
        check=lambda: assert_agree(step(fused, 0.0), step(in_float32, 0.0)),
    )
