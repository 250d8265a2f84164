import copy
import inspect
import pickle

import pytest
import skimage
import torch
import transformers

from tests.support.twins import (
    assert_close,
    assert_same_loss_curve,
    assert_same_outputs,
    assert_same_step,
    tiny_vit,
    twins,
)
from vitfast.vit import ViTForImageClassification, ViTModel

CLASSES = [ViTModel, ViTForImageClassification]


def image_batch(model_class, size=(12, 12), device="cpu"):
    labels = {} if model_class is ViTModel else {"labels": torch.tensor([2, 0], device=device)}
    return {"pixel_values": torch.randn(2, 3, *size, device=device), **labels}


@pytest.mark.parametrize("model_class", CLASSES)
def test_outputs_and_gradients(main_target, model_class):
    device = main_target.device
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same_step(*twins(model_class, tiny_vit(), device), image_batch(model_class, device=device))


@pytest.mark.parametrize("model_class", CLASSES)
@pytest.mark.parametrize(
    ("config", "size", "options"),
    [
        ({"qkv_bias": False, "hidden_act": "relu"}, (12, 12), {}),
        ({"image_size": (8, 18), "patch_size": (4, 6)}, (8, 18), {}),
        ({"num_hidden_layers": 0}, (12, 12), {}),
        ({}, (17, 22), {"interpolate_pos_encoding": True}),
        ({}, (12, 12), {"output_hidden_states": True}),
        ({"attn_implementation": "eager"}, (12, 12), {"output_attentions": True}),
        ({}, (12, 12), {"attention_mask": torch.arange(20).view(2, 10) % 3 != 2}),
    ],
    ids=["no biases", "rectangles", "no layers", "interpolated", "hidden states", "attentions", "mask"],
)
def test_variants(model_class, config, size, options):
    assert_same_step(*twins(model_class, tiny_vit(**config)), image_batch(model_class, size) | options)


def test_masked_patches():
    inputs = image_batch(ViTModel) | {"bool_masked_pos": torch.rand(2, 9) < 0.5}
    assert_same_step(*twins(ViTModel, tiny_vit(), use_mask_token=True), inputs)


@pytest.mark.parametrize("model_class", CLASSES)
def test_gradient_checkpointing(model_class):
    ours, original = twins(model_class, tiny_vit())
    ours.gradient_checkpointing_enable()
    assert_same_step(ours, original, image_batch(model_class))


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_bf16_is_as_close_to_float32_as_the_original(main_target, autocast):
    ours, original = twins(ViTModel, tiny_vit(), main_target.device)
    images = torch.randn(4, 3, 12, 12, device=main_target.device)

    def output_and_gradient(model):
        out = model(images).last_hidden_state
        return out, torch.autograd.grad(out.sin().sum(), model.embeddings.patch_embeddings.projection.weight)[
            0
        ]

    exact = output_and_gradient(original)
    with torch.autocast(main_target.device, torch.bfloat16, enabled=autocast):
        results = [output_and_gradient(model if autocast else model.bfloat16()) for model in (ours, original)]
    for found, expected, truth in zip(*results, exact, strict=True):
        assert found.dtype == expected.dtype
        assert (found - truth).abs().max() <= 2 * (expected - truth).abs().max()


@pytest.mark.parametrize("model_class", CLASSES)
def test_checkpoints_load_in_both_directions(model_class, tmp_path):
    ours, original = twins(model_class, tiny_vit())
    assert inspect.signature(ours.forward) == inspect.signature(original.forward)
    ours.save_pretrained(tmp_path / "ours")
    original.save_pretrained(tmp_path / "original")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "original" / name).read_bytes()
    loaded = model_class.from_pretrained(tmp_path / "original")
    assert_same_step(loaded, type(original).from_pretrained(tmp_path / "ours"), image_batch(model_class))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stay_fused(clone):
    ours, original = twins(ViTForImageClassification, tiny_vit())
    assert type(clone(ours).vit) is ViTModel
    assert_same_step(clone(ours), original, image_batch(ViTForImageClassification))


@pytest.mark.slow
def test_compiles_whole():
    ours, original = twins(ViTForImageClassification, tiny_vit())
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(ours, original, image_batch(ViTForImageClassification))


def test_trains_to_the_same_loss_curve():
    images = torch.randn(4, 8, 3, 12, 12)
    batches = [{"pixel_values": batch, "labels": batch.mean(dim=(2, 3)).argmax(1)} for batch in images] * 10
    assert_same_loss_curve(*twins(ViTForImageClassification, tiny_vit()), batches)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.zeros(2, 3, 16, 16),), r"pixel_values must have shape \(batch, 3, 12, 12\)"),
        ((torch.zeros(2, 1, 12, 12),), "pixel_values must have shape"),
        ((torch.zeros(2, 3, 12, 12), torch.ones(2, 9).bool()), "use_mask_token"),
    ],
)
def test_bad_input_is_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        ViTModel(tiny_vit())(*inputs)


@pytest.mark.hub
def test_published_vit():
    name = "google/vit-base-patch16-224"
    ours = ViTForImageClassification.from_pretrained(name)
    original = transformers.ViTForImageClassification.from_pretrained(name)
    inputs = dict(
        transformers.AutoImageProcessor.from_pretrained(name)(skimage.data.coffee(), return_tensors="pt")
    )
    assert_same_step(ours, original, inputs | {"labels": torch.tensor([7])}, 1e-4)
    with torch.no_grad():
        assert ours.config.id2label[ours(**inputs).logits.argmax().item()] == "espresso"
        assert_same_outputs(ours.vit(**inputs), original.vit(**inputs), 1e-4)
        small = {"pixel_values": inputs["pixel_values"][..., :96, :160], "interpolate_pos_encoding": True}
        assert_close(ours(**small).logits, original(**small).logits, 1e-4)
