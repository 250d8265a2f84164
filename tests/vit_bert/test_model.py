import copy
import json
import pickle

import pytest
import torch
import transformers

import vitfast
from tests.support.twins import MASK, assert_close, assert_same_gradients, text_batch
from tests.vit_bert.world import COLOURS, bert, roughened, student, vit
from vitfast.vit_bert import ViTBert, ViTBertConfig

IMAGES = torch.randn(3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([2, 0, 1])
LABELS = torch.where(MASK.bool() & (torch.arange(7) % 2 == 1), 7, -100)


def test_post_norm_text_path_is_bert():
    source, batch = bert(), text_batch()
    model = student(source, norm="post")
    batch["input_ids"][1, :3] = torch.tensor([0, 5, 5])  # the padding token, whose lookup has no gradient
    assert_close(model(**batch).last_hidden_state, source.bert(**batch).last_hidden_state)
    assert_close(model(**batch, head="masked_tokens").logits, source(**batch).logits)
    output, expected = model(**batch, labels=LABELS, head="masked_tokens"), source(**batch, labels=LABELS)
    assert_close(output.logits, expected.logits[LABELS != -100])
    (output.loss + expected.loss).backward()
    assert_close(model.get_input_embeddings().weight.grad, source.get_input_embeddings().weight.grad)


@pytest.mark.parametrize("name", ["text_embeddings.word_embeddings", "vocabulary_head.decoder", "encoder"])
def test_hooked_modules_are_called(name):
    model, seen = student(), []
    model.get_submodule(name).register_forward_hook(lambda *_: seen.append(name))
    model(**text_batch(), labels=LABELS, head="masked_tokens", head_only=True)
    assert seen == [name]


@pytest.mark.hub
def test_published_bert_fills_a_gap_in_both_arrangements():
    name = "google/bert_uncased_L-2_H-128_A-2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer("she moved to new [MASK] city.", return_tensors="pt")
    for norm in ("pre", "post"):
        logits = ViTBert.from_bert(name, norm=norm)(**batch, head="masked_tokens").logits
        assert tokenizer.decode(logits[0, 5].argmax()) == "york"


@pytest.mark.parametrize("shape", [(12, 12), (20, 8)])
def test_pre_norm_image_path_is_vit(shape):
    model, source = roughened(student()), vit().vit
    ours, theirs = model.image_embeddings, source.embeddings
    theirs.cls_token, theirs.position_embeddings = ours.class_token, ours.positions
    theirs.patch_embeddings.projection, source.layernorm = ours.projection, model.encoder.norm
    for ours, theirs in zip(model.encoder.layers, source.layers, strict=True):
        attention, mlp = theirs.attention, theirs.mlp
        attention.q_proj, attention.k_proj, attention.v_proj = ours.query, ours.key, ours.value
        attention.o_proj, mlp.fc1, mlp.fc2 = ours.attention_output, ours.intermediate, ours.output
        theirs.layernorm_before, theirs.layernorm_after = ours.attention_norm, ours.mlp_norm
    inputs = {"pixel_values": torch.randn(2, 3, *shape), "interpolate_pos_encoding": shape != (12, 12)}
    output, expected = model(**inputs, head="image"), source(**inputs).last_hidden_state
    assert_close(output.last_hidden_state, expected)
    assert_close(output.logits, model.heads["image"](expected[:, 0]))


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("change", ["head_only", "skip_padding", "checkpointing", "hook"])
@pytest.mark.filterwarnings("ignore:.*it is hooked")
def test_shortcuts_change_no_loss_or_gradient(norm, change):
    plain, text, seen = roughened(student(norm=norm)).train(), text_batch(), []
    changed = copy.deepcopy(plain)
    if change == "checkpointing":
        changed.gradient_checkpointing_enable()
        assert changed.encoder.layers[0].block().checkpoint is not None
    if change == "hook":
        changed.encoder.layers[0].register_forward_hook(lambda *_: seen.append(1))
    for inputs in (
        {"pixel_values": IMAGES, "labels": CLASSES, "head": "image"},
        {**text, "labels": CLASSES, "head": "image"},
        {**text, "labels": LABELS, "head": "masked_tokens"},
    ):
        option = "skip_padding" if change == "skip_padding" else "head_only"
        found, expected = changed(**inputs, **{option: True}), plain(**inputs)
        assert_close(found.logits, expected.logits)
        assert_close(found.class_token, expected.last_hidden_state[:, 0])
        (found.loss + expected.loss).backward()
    assert_same_gradients(changed, plain)
    assert len(seen) == 3 * (change == "hook")


def test_both_kinds_of_input_on_each_back_end(main_target):
    def losses(model):
        text = {name: value.to(model.device) for name, value in {**batch, "labels": LABELS}.items()}
        images = {"pixel_values": IMAGES[:1].to(model.device), "labels": CLASSES[:1].to(model.device)}
        heads = (text, "masked_tokens"), (images, "image")
        found = torch.stack([model(**inputs, head=head, head_only=True).loss for inputs, head in heads])
        found.sum().backward()
        model.cpu()
        return found.cpu()

    plain, batch = student(), text_batch()
    found = losses(model := copy.deepcopy(plain).to(main_target.device))
    with vitfast.backend("reference"):
        assert_close(found, losses(plain))
    assert_same_gradients(model, plain)


@pytest.mark.slow
def test_compiled_frozen_and_pickled_models_agree():
    model, text = roughened(student()), text_batch()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for other in (compiled, vitfast.freeze(pickle.loads(pickle.dumps(model)))):
        for inputs in ({"pixel_values": IMAGES, "head": "image"}, {**text, "head": "masked_tokens"}):
            assert_close(other(**inputs, head_only=True).logits, model(**inputs).logits)


def test_saved_model_keeps_heads_size_and_tied_weights(tmp_path):
    model = roughened(student())
    model.add_head("similarity", 1)
    images = torch.randn(2, 3, 16, 16)
    expected = model(pixel_values=images, head="similarity", interpolate_pos_encoding=True).logits
    model.resize_images(16)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert loaded.config.heads == {"image": COLOURS, "similarity": ["0"]}
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    output = loaded(pixel_values=images, labels=torch.tensor([0.5, 2.0]), head="similarity")
    assert_close(output.loss, (expected[:, 0] - torch.tensor([0.5, 2.0])).square().mean())
    assert_close(loaded(**(batch := text_batch()))[0], model(**batch)[0])

    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"format_version": config["format_version"] + 1}))
    with pytest.raises(ValueError, match="format version 2"):
        ViTBert.from_pretrained(tmp_path)


@pytest.mark.parametrize(("config", "millions"), [(ViTBertConfig.base(), 85), (ViTBertConfig.large(), 302)])
def test_presets(config, millions):
    with torch.device("meta"):
        assert sum(param.numel() for param in ViTBert(config).encoder.parameters()) // 10**6 == millions


def test_a_bert_without_a_vocabulary_head_is_reported(tmp_path):
    bert().bert.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="vocabulary_head starts at random"):
        ViTBert.from_bert(tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(), "exactly one of input_ids and pixel_values"),
        (lambda model: model(pixel_values=IMAGES, labels=CLASSES), r"head must be one of \['image'"),
        (lambda model: model(pixel_values=IMAGES[:, :, :8]), "pixel_values must have shape"),
        (
            lambda model: model(pixel_values=IMAGES, labels=CLASSES[:2], head="image"),
            "labels must have shape",
        ),
        (lambda model: model(input_ids=torch.ones(1, 33, dtype=torch.long)), "only 32 positions"),
        (lambda model: model.add_head("train", 2), "cannot be named 'train'"),
        (lambda model: model.add_head("mood", 0), "labels must be"),
        (lambda model: model.resize_images(13), "multiple of patch_size"),
        (lambda _: student(norm="both"), "norm must be"),
        (lambda _: student(vit()), "a bert model is needed"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(student())
