import pytest
import torch
from torch.nn import functional as F

from vitfast import ops


@pytest.mark.parametrize(
    ("query", "key", "mask", "options"),
    [
        ((5, 8), (7, 8), (5, 7), {}),
        ((3, 5, 8), (3, 7, 8), (3, 1, 7), {"scale": 0.3}),
        ((2, 3, 5, 8), (1, 1, 7, 8), None, {"is_causal": True}),
        ((1, 3, 5, 8), (2, 3, 7, 8), (2, 1, 1, 7), {}),
        ((2, 3, 2, 5, 8), (3, 2, 7, 8), (2, 1, 1, 5, 7), {}),
        ((2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (3, 1, 1, 7), {}),
        ((2, 6, 5, 8), (2, 2, 7, 8), (6, 5, 7), {"enable_gqa": True}),
    ],
)
def test_is_torchs_function(query, key, mask, options):
    tensors = {"query": torch.randn(query), "key": torch.randn(key), "value": torch.randn(key)}
    inputs, options = (
        [x.requires_grad_() for x in tensors.values()],
        options | {"attn_mask": mask and torch.randn(mask)},
    )
    outputs = [module.scaled_dot_product_attention(**tensors, **options) for module in (ops, F)]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), inputs)) for out in outputs])


@pytest.mark.parametrize(
    ("key", "enable_gqa", "message"),
    [
        ((4, 7, 8), True, "4 heads of key must divide"),
        ((4, 7, 8), False, "do not broadcast"),
        ((8,), False, "key"),
    ],
)
def test_bad_shapes_are_named(key, enable_gqa, message):
    with pytest.raises(ValueError, match=message):
        ops.scaled_dot_product_attention(torch.ones(6, 5, 8), *[torch.ones(key)] * 2, enable_gqa=enable_gqa)
