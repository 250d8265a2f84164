import copy
import pickle

import pytest
import torch
import transformers
from timm.layers import SwiGLU
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import ResPostBlock, VisionTransformer
from torch import nn

import vitfast
from tests.support.families import build
from tests.support.twins import (
    assert_close,
    assert_same_gradients,
    assert_same_outputs,
    assert_same_step,
    text_batch,
    tiny_bert,
    tiny_vit,
)
from vitfast.ops._attention import native


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, forward = [], native.forward
    monkeypatch.setattr(native, "forward", lambda *args: calls.append(forward(*args)))
    return calls


def fused_twin(original):
    with torch.no_grad():
        for parameter in original.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    ours = copy.deepcopy(original)
    before = dict(ours.named_parameters())
    assert vitfast.fuse(vitfast.fuse(ours)) is ours
    assert all(before.pop(name) is parameter for name, parameter in ours.named_parameters())
    assert not before
    return ours


def timm_vit(kind=VisionTransformer, **options):
    return kind(img_size=12, patch_size=4, embed_dim=32, depth=2, num_heads=2, num_classes=3, **options)


@pytest.mark.parametrize(
    "name",
    [
        *("BertModel", "BertForMaskedLM", "BertForSequenceClassification", "BertForQuestionAnswering"),
        *("ViTModel", "ViTForImageClassification", "ViTForMaskedImageModeling"),
    ],
)
def test_transformers_models(name, kernel_calls):
    is_bert = name.startswith("Bert")
    config = tiny_bert(num_labels=2) if is_bert else tiny_vit(encoder_stride=4)
    original = getattr(transformers, name)(config)
    inputs = text_batch() if is_bert else {"pixel_values": torch.randn(2, 3, 12, 12)}
    assert_same_step(fused_twin(original), original, inputs)
    assert len(kernel_calls) == 2


def test_models_inside_another(kernel_calls):
    both = nn.ModuleDict({"text": transformers.BertModel(tiny_bert()), "image": timm_vit()})
    vitfast.fuse(both)
    both["text"](**text_batch()), both["image"](torch.randn(1, 3, 12, 12))
    assert len(kernel_calls) == 4


def test_hidden_states_survive_a_fall_back_to_transformers():
    original = transformers.BertModel(tiny_bert())
    ours, inputs = fused_twin(original), text_batch() | {"output_hidden_states": True}
    ours.encoder.register_forward_hook(lambda *_: None)
    with pytest.warns(vitfast.FallbackWarning):
        assert_same_outputs(ours(**inputs), original(**inputs))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init_values": 0.5, "drop_path_rate": 0.5},
        {"global_pool": "avg", "class_token": False},
        {"global_pool": "map"},
        {"qk_norm": True},
        {"qk_norm": True, "norm_layer": "rmsnorm"},
        {"reg_tokens": 2, "no_embed_class": True},
        {"pre_norm": True, "qkv_bias": False, "act_layer": "quick_gelu"},
        {"dynamic_img_size": True, "norm_layer": "rmsnorm", "scale_mlp_norm": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_timm(options, checkpointed, kernel_calls):
    original = timm_vit(**options)
    ours, images = fused_twin(original), torch.randn(4, 3, 12, 12)
    ours.set_grad_checkpointing(checkpointed)
    outputs = []
    for model in (ours, original):
        torch.manual_seed(1)  # stochastic depth draws the same samples in both
        outputs.append(model(images))
        outputs[-1].sin().sum().backward()
    assert_close(*outputs)
    assert_same_gradients(ours, original)
    assert len(kernel_calls) >= 2
    with torch.no_grad():
        ours = pickle.loads(pickle.dumps(ours.eval()))
        assert_close(ours.forward_features(images), original.eval().forward_features(images))


def test_timm_masks_and_hooks():
    original = timm_vit()
    ours, images = fused_twin(original), torch.randn(2, 3, 12, 12)
    mask = torch.rand(10, 10).fill_diagonal_(0) < 0.5
    assert_close(ours(images, attn_mask=mask), original(images, attn_mask=mask))
    with pytest.warns(vitfast.FallbackWarning, match="is_causal"):
        assert_close(ours(images, is_causal=True), original(images, is_causal=True))
    for model in (ours, original):
        model.blocks[1].register_forward_hook(lambda module, inputs, out: out.flip(1))
    with pytest.warns(vitfast.FallbackWarning, match="hooked"):
        assert_close(ours(images), original(images))


class OwnBert(transformers.BertModel):
    pass


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: timm_vit(scale_attn_norm=True), "scale_attn_norm"),
        (lambda: timm_vit(block_fn=ResPostBlock), "ResPostBlock"),
        (lambda: timm_vit(mlp_layer=SwiGLU), "SwiGLU"),
        (lambda: timm_vit(VisionTransformerDistilled), "VisionTransformerDistilled"),
        (lambda: transformers.BertLMHeadModel(tiny_bert(is_decoder=True)), "is_decoder"),
        (lambda: OwnBert(tiny_bert()), "OwnBert"),
    ],
)
def test_a_variant_is_refused_by_name_and_nothing_changes(make, named):
    both = nn.ModuleList([transformers.ViTModel(tiny_vit()), make()])
    with pytest.raises(ValueError, match=named):
        vitfast.fuse(both)
    assert type(both[0]) is transformers.ViTModel


def test_a_tower_is_fused_beside_a_subclass_of_a_language_model():
    class OwnQwen(transformers.Qwen3Model):
        pass

    tower, language = build("siglip").vision_model, OwnQwen(build("qwen3").config)
    with pytest.raises(ValueError, match="OwnQwen"):
        vitfast.fuse(language)
    with pytest.warns(vitfast.FallbackWarning, match="OwnQwen"):
        vitfast.fuse(nn.ModuleList([tower, language]))
    assert type(tower) is not transformers.SiglipVisionModel
    assert type(language) is OwnQwen


def test_nothing_to_fuse():
    with pytest.raises(ValueError, match="Linear holds no"):
        vitfast.fuse(nn.Linear(2, 2))
