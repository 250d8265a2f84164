"""A module that was hooked, wrapped or replaced is really called, and sees what it would in transformers."""

import warnings

import pytest
import torch
from torch import nn

import vitfast
from tests.support.twins import assert_same_outputs, assert_same_step, text_batch, tiny_bert, tiny_vit, twins
from vitfast.bert import BertForSequenceClassification
from vitfast.vit import ViTForImageClassification

FAMILIES = {
    "bert": lambda: (*twins(BertForSequenceClassification, tiny_bert()), text_batch()),
    "vit": lambda: (
        *twins(ViTForImageClassification, tiny_vit()),
        {"pixel_values": torch.randn(3, 3, 12, 12)},
    ),
}


class MixesTokens(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) + self.inner(x).mean(dim=1, keepdim=True)


def hook_outputs(module, seen):
    def record_and_change(module, inputs, output):
        seen.append(output[0] if isinstance(output, (tuple, dict)) else output)
        return output * 1.5 if isinstance(output, torch.Tensor) else output

    return module.register_forward_hook(record_and_change)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hook_on_any_module(family):
    ours, original, inputs = FAMILIES[family]()
    for name, _ in original.named_modules():
        found, expected = [], []
        with (
            hook_outputs(ours.get_submodule(name), found),
            hook_outputs(original.get_submodule(name), expected),
            warnings.catch_warnings(action="ignore", category=vitfast.FallbackWarning),
        ):
            assert_same_outputs(ours(**inputs), original(**inputs))
        assert_same_outputs(found, expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", [nn.Linear, nn.LayerNorm, nn.Dropout])
def test_wrapped_leaves(family, kind):
    ours, original, inputs = FAMILIES[family]()
    for model in (ours, original):
        for name, module in list(model.named_modules()):
            if type(module) is kind and not name.endswith("self.dropout"):  # that one only holds a rate
                model.set_submodule(name, MixesTokens(module))
    assert_same_step(ours, original, inputs | {"labels": torch.tensor([0, 2, 1])}, 1e-4)


def test_a_hooked_layer_is_announced_once():
    ours, _, inputs = FAMILIES["vit"]()
    ours.vit.layers[0].register_forward_hook(lambda *_: None)
    with pytest.warns(vitfast.FallbackWarning, match="ViTLayer") as caught:
        ours(**inputs), ours(**inputs)
    assert len(caught) == 1
    with pytest.raises(ValueError, match="head_mask"):
        ours(**inputs, head_mask=torch.ones(2))


def test_a_convolution_with_another_stride():
    ours, original, inputs = FAMILIES["vit"]()
    for model in (ours, original):
        projection = model.vit.embeddings.patch_embeddings.projection
        projection.stride, projection.padding = (5, 5), (1, 1)
    assert_same_outputs(ours(**inputs), original(**inputs))


def test_weights_are_read_at_every_call():
    ours, original, inputs = FAMILIES["bert"]()
    ours.eval()(**inputs)
    for parameter in (*ours.parameters(), *original.parameters()):
        parameter.data.mul_(0.5)
    assert_same_outputs(ours(**inputs), original(**inputs))


@torch.no_grad()
def test_what_a_hook_keeps_is_not_written_over():
    pixels, kept = torch.randn(40, 3, 12, 12), ([], [])
    for model, seen in zip(
        twins(ViTForImageClassification, tiny_vit(num_hidden_layers=3)), kept, strict=True
    ):
        model.vit.layers[0].mlp.fc2.register_forward_pre_hook(
            lambda _, inputs, seen=seen: seen.append(inputs[0])
        )
        seen.append(model(pixels).logits)
    assert_same_outputs(*kept)
