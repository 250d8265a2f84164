"""The classes against transformers' BERT and the written definitions of their losses."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

from tests.support.oscar import (
    MASK,
    VOCABULARY,
    WIDTH,
    caption_batch,
    on_transformers,
    pair_batch,
    tiny_config,
    tiny_model,
    to_device,
)
from tests.support.twins import assert_close
from vitfast import ops, oscar

Classifier = oscar.ImageBertForSequenceClassification


def assert_same_loss(model, found, expected):
    assert_close(found, expected)
    params = list(model.parameters())
    gradients = (torch.autograd.grad(loss, params, materialize_grads=True) for loss in (found, expected))
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("hidden_act", ["gelu", "relu", "swish"])
def test_encoder_keeps_the_values_at_padded_positions(hidden_act):
    model, batch = tiny_model(oscar.BertImgModel, hidden_act=hidden_act), pair_batch()
    found, expected = model(**batch), on_transformers(model)(**batch)
    assert_close(found[0], expected[0])
    assert_same_loss(model, *(sum(x.sin().mean() for x in outputs) for outputs in (found, expected)))
    assert_close(model(**batch, skip_padding=True)[0], expected[0] * MASK[..., None])


def test_encoder_under_an_asymmetric_mask():
    model, batch = tiny_model(oscar.BertImgModel), pair_batch()
    mask = (torch.rand(3, 11, 11) < 0.5) * MASK[:, None] * MASK[:, :, None]
    mask[:, :, 0], mask[:, :, 1] = MASK, 0  # position 1 sees others, and none sees it
    batch["attention_mask"] = mask
    assert_close(model(**batch)[0], on_transformers(model)(**batch)[0] * MASK[..., None])


def test_classifier_step(main_target):
    model = tiny_model(Classifier, num_labels=5, loss_type="bce").to(main_target.device)
    batch = to_device(pair_batch() | {"labels": torch.rand(3, 5)}, main_target.device)
    loss, labels = model(**batch)[0], batch.pop("labels")
    logits = model.classifier(on_transformers(model.bert)(**batch)[1])
    assert_same_loss(model, loss, 5 * F.binary_cross_entropy_with_logits(logits, labels))


def test_multiple_choice_joins_the_pooled_vectors():
    model, batch = tiny_model(oscar.ImageBertForMultipleChoice, num_choice=3, classifier="mlp"), pair_batch()
    pooled = on_transformers(model.bert)(**batch)[1]
    (logits,) = model(**{name: value[None] for name, value in batch.items()})
    assert_close(logits, model.classifier(pooled.reshape(1, -1)))
    assert isinstance(model.classifier[2], torch.nn.LayerNorm)


@pytest.mark.parametrize("masked_only", [False, True])
def test_pretraining_step(masked_only):
    model, batch = tiny_model(oscar.BertImgForPreTraining, num_contrast_classes=3), pair_batch()
    labels, classes = torch.full((3, 11), -1), torch.tensor([0, 2, 1])
    labels[0, 1], labels[1, 2], labels[1, 6] = 7, 8, 9
    tokens, contrast = model.cls(*on_transformers(model.bert)(**batch))
    expected = F.cross_entropy(tokens.transpose(1, 2), labels, ignore_index=-1)
    found = model(**batch, masked_lm_labels=labels, next_sentence_label=classes, masked_only=masked_only)
    assert_close(found[1], tokens[labels >= 0] if masked_only else tokens)
    assert_close(found[3], expected)
    assert_same_loss(model, found[0], expected + F.cross_entropy(contrast, classes))
    unlabelled = {"masked_lm_labels": torch.full((3, 11), -1), "next_sentence_label": classes}
    assert model(**batch, **unlabelled, masked_only=masked_only)[3] == 0


def test_caption_loss_is_a_smoothed_divergence_that_comes_to_drop_its_worst_rows():
    settings = {"label_smoothing": 0.1, "drop_worst_ratio": 0.2, "drop_worst_after": 1, "tie_weights": True}
    model, batch = tiny_model(oscar.BertForImageCaptioning, **settings), caption_batch()
    marked, ids = torch.zeros(3, 10, dtype=torch.int), torch.tensor([[5, 6, 0], [7, 0, 0], [8, 9, 0]])
    marked[[0, 0, 1, 2, 2], [1, 4, 2, 3, 6]] = 1
    targets = torch.full((5, VOCABULARY), 0.1 / (VOCABULARY - 1)).scatter(1, ids[ids > 0][:, None], 0.9)
    for kept in (5, 4):
        logits = model.cls(on_transformers(model.bert)(**batch)[0][:, :10][marked == 1])
        rows = F.kl_div(logits.log_softmax(1), targets, reduction="none").sum(1)
        loss, _ = model(**batch, masked_pos=marked, masked_ids=ids)
        assert_same_loss(model, loss, rows.sort().values[:kept].mean())


def test_a_wrong_number_of_masked_ids_does_not_pass(main_target):
    model, marked = tiny_model(oscar.BertForImageCaptioning), F.one_hot(torch.tensor([1, 2, 3]), 10)
    batch = to_device(caption_batch() | {"masked_pos": marked}, main_target.device)
    ids = torch.tensor([[5, 6], [7, 0], [8, 0]])
    with pytest.raises(ValueError, match="marks 3 tokens, but masked_ids has 4"):
        model.to(main_target.device)(**batch, masked_ids=ids)
    if batch["input_ids"].is_cuda:
        assert model(**batch, masked_ids=ids.cuda())[0].isnan()


def test_layers_are_given_no_padding(monkeypatch):
    seen, product = [], ops.linear_forward

    def note_expansion(x, weights, biases, activation, *others):
        seen.extend([len(x)] if activation else [])
        return product(x, weights, biases, activation, *others)

    monkeypatch.setattr(ops, "linear_forward", note_expansion)
    tiny_model(Classifier)(**pair_batch())
    marked = F.one_hot(torch.tensor([1, 2, 3]), 10)
    tiny_model(oscar.BertForImageCaptioning)(**caption_batch(), masked_pos=marked, masked_ids=marked * 5)
    assert seen == [MASK.sum(), 3, 3 * 7 + 11, 6]


def test_history_states_stand_for_earlier_tokens():
    model, ids = tiny_model(oscar.BertImgModel, output_hidden_states=True), pair_batch()["input_ids"]
    causal = torch.ones(3, 7, 7).tril()
    whole, _, states = model(ids, attention_mask=causal)
    history = [state[:, :5] for state in states]
    rest = model(ids[:, 5:], None, causal[:, 5:], torch.arange(5, 7), encoder_history_states=history)
    assert_close(rest[0], whole[:, 5:])


@pytest.mark.parametrize("name", ["bert", "bert.encoder", "bert.encoder.layer.1.output.dense"])
def test_a_hook_sees_every_position(name):
    model, batch, shapes = tiny_model(Classifier), pair_batch(), []
    (expected,) = model(**batch)
    model.get_submodule(name).register_forward_hook(
        lambda module, args, out: shapes.append((out[0] if isinstance(out, tuple) else out).shape)
    )
    assert_close(model(**batch)[0], expected)
    assert shapes == [(3, 11, 32)]


@pytest.mark.slow
def test_copies_checkpointing_and_compilation_change_nothing():
    model, batch = tiny_model(Classifier).train(), pair_batch() | {"labels": torch.tensor([0, 1, 1])}
    expected = model(**batch)[0]
    traced = torch.compile(model, fullgraph=True, backend="eager")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), traced):
        assert_close(twin(**batch)[0], expected)
    model.gradient_checkpointing_enable()
    assert_same_loss(model, model(**batch)[0], expected)


def test_autocast():
    model, batch = tiny_model(oscar.BertImgModel), caption_batch()
    with torch.autocast("cpu", torch.bfloat16):
        found = model(**batch)[0]
    assert_close(found.float(), model(**batch)[0], tolerance=5e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"img_feats": torch.ones(3, 4, WIDTH - 6)}, "six position values"),
        ({"attention_mask": None}, "img_feats needs an attention_mask"),
        ({"attention_mask": MASK[:, :7]}, r"attention_mask must have shape \(3, 11\)"),
        ({"token_type_ids": MASK}, "second argument is token_type_ids"),
        ({"labels": torch.ones(3, 2)}, "labels has shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(Classifier)(**pair_batch() | change)


@pytest.mark.parametrize("kind", ["dis_code", "dis_code_t", "dis_code_scale"])
def test_discrete_features_are_refused(kind):
    with pytest.raises(ValueError, match=kind):
        Classifier(tiny_config(img_feature_type=kind))
