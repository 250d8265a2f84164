import warnings

import pytest
import torch
from torch.nn import functional as F

import vitfast
from tests.support.twins import assert_close
from vitfast.vit import ViT

SETTINGS = {
    "image_size": 10,
    "patch_size": 2,
    "num_classes": 5,
    "dim": 32,
    "depth": 2,
    "heads": 2,
    "mlp_dim": 24,
}


def by_hand(weights, images, mask, pool):
    """The model, written out over its state dict."""

    def apply(function, name, x):
        return function(x, weight=weights[f"{name}.weight"], bias=weights.get(f"{name}.bias"))

    def norm(x, **affine):
        return F.layer_norm(x, (32,), **affine)

    patches = images.view(-1, 3, 5, 2, 5, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, 25, 12)
    x = apply(F.linear, "patch_to_embedding", patches)
    x = torch.cat([weights["cls_token"].expand(len(x), 1, 32), x], dim=1) + weights["pos_embedding"]
    visible = F.pad(mask, (1, 0), value=True)
    for attention, mlp in (
        (f"transformer.layers.{i}.0.fn", f"transformer.layers.{i}.1.fn") for i in range(2)
    ):
        qkv = apply(F.linear, f"{attention}.fn.to_qkv", apply(norm, f"{attention}.norm", x))
        q, k, v = qkv.view(-1, 26, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, visible[:, None, None], scale=32**-0.5)
        x = x + apply(F.linear, f"{attention}.fn.to_out.0", mixed.transpose(1, 2).flatten(2))
        inner = F.gelu(apply(F.linear, f"{mlp}.fn.net.0", apply(norm, f"{mlp}.norm", x)))
        x = x + apply(F.linear, f"{mlp}.fn.net.3", inner)
    x = (
        x[:, 0]
        if pool == "cls"
        else torch.stack([row[keep].mean(0) for row, keep in zip(x, visible, strict=True)])
    )
    return apply(F.linear, "mlp_head.4", F.gelu(apply(F.linear, "mlp_head.1", apply(norm, "mlp_head.0", x))))


@pytest.mark.parametrize("pool", ["cls", "mean"])
@pytest.mark.parametrize(("batch", "masked"), [(3, False), (1, True), (2, True), (3, True)])
def test_outputs_and_gradients(main_target, pool, batch, masked):
    model = ViT(**SETTINGS, pool=pool).to(main_target.device)
    images = main_target.randn(batch, 3, 10, 10)
    mask = main_target.tensor(torch.rand(batch, 25) < (0.6 if masked else 1))
    weights = dict(model.named_parameters())
    results = model(images, mask.view(batch, 5, 5) if masked else None), by_hand(weights, images, mask, pool)
    assert_close(*results)
    for pair in zip(
        *(torch.autograd.grad(out.sum(), [images, *weights.values()]) for out in results), strict=True
    ):
        assert_close(*pair)


def test_a_hook_on_any_module_is_called():
    model, images, mask = ViT(**SETTINGS), torch.randn(2, 3, 10, 10), torch.rand(2, 25) < 0.6
    expected, calls = model(images, mask), []
    for module in model.modules():
        calls.clear()
        with (
            module.register_forward_hook(lambda *_: calls.append(1)),
            warnings.catch_warnings(action="ignore", category=vitfast.FallbackWarning),
        ):
            assert_close(model(images, mask), expected)
        assert len(calls) == (module is not model.transformer.layers)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_size": 11}, "image_size"),
        ({"image_size": 8}, "16 patches"),
        ({"heads": 3}, "heads"),
        ({"pool": "max"}, "pool"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        ViT(**SETTINGS | change)
