"""What transformers means by a mask, a position or a switch, a fused model means too."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import transformers

import vitfast
from tests.support.families import FAMILIES, TEXT_FAMILIES, build, inputs_for
from tests.support.twins import MASK, assert_close


def twins(family, head="Model", **changes):
    original = build(family, head, **changes)
    return vitfast.fuse(copy.deepcopy(original)), original


def switch_modules(model):
    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.is_causal = not module.is_causal


def switch_configs(model, value):
    for module in model.modules():
        if hasattr(module, "config"):
            module.config.is_causal = value


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "switch",
    [switch_modules, lambda model: switch_configs(model, True), lambda model: switch_configs(model, False)],
    ids=["modules", "configs on", "configs off"],
)
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_is_causal_is_followed(family, switch, masked):
    models, inputs = twins(family), inputs_for(family)
    inputs = {name: x for name, x in inputs.items() if masked or name != "attention_mask"}
    models[0](**inputs)
    for model in models:
        switch(model)
    with warnings.catch_warnings(action="ignore", category=vitfast.FallbackWarning):
        assert_close(*(model(**inputs)[0] for model in models))


@pytest.mark.parametrize("attention", ["sdpa", "eager", "flash_attention_2", "flex_attention"])
@pytest.mark.parametrize("family", ["bert", "electra"])
@torch.no_grad()
def test_texts_that_positions_pack_are_kept_apart(family, attention):
    (ours, original), ids = twins(family), torch.randint(3, 49, (1, 10))
    positions = torch.cat([torch.arange(6), torch.arange(4)])[None]
    ours.config._attn_implementation_internal = attention
    if "flash" in attention:
        expected = torch.cat([original(text)[0] for text in ids.split(6, dim=1)], dim=1)
        assert_close(ours(ids, torch.ones_like(ids), position_ids=positions)[0], expected)
    else:
        expected = original(ids, position_ids=positions)[0]
    assert_close(ours(ids, position_ids=positions)[0], expected)


def test_positions_under_flash_attention_go_to_the_original_where_no_rule_is_declared():
    ours, ids = twins("modernbert")[0], torch.randint(3, 49, (1, 4))
    ours.config._attn_implementation_internal = "flash_attention_2"
    with (
        mock.patch.object(ours, "_run_original") as original,
        pytest.warns(vitfast.FallbackWarning, match="several"),
    ):
        ours(ids, position_ids=torch.tensor([[0, 1, 0, 1]]))
    assert original.call_count == 1


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_one_dropout_mask_with_and_without_gradients(family, skip_padding, checkpointed):
    model, inputs = build(family).train(), inputs_for(family)
    for part in (
        *model.modules(),
        *(module.config for module in model.modules() if hasattr(module, "config")),
    ):
        for name, value in vars(part).items():
            if isinstance(value, float) and ("dropout" in name or name == "p"):
                vars(part)[name] = 0.2
    vitfast.fuse(model, skip_padding=skip_padding)
    if checkpointed and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def output(seed, with_gradients):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(with_gradients):
            return model(**inputs)[0]

    assert_close(output(1, False), output(1, True))
    assert not torch.allclose(output(1, False), output(2, False), atol=1e-3)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "mpnet"])
@torch.no_grad()
def test_padding_takes_no_position(family):
    (ours, original), ids = twins(family), torch.randint(3, 49, (2, 60))
    ids[:, 38:] = original.config.pad_token_id
    mask = ids != original.config.pad_token_id
    assert_close(ours(ids, mask)[0], original(ids, mask)[0])
    ids[1, 38] = 3
    with pytest.raises(ValueError, match="input_ids has 39 tokens, but the model has only 38 positions"):
        ours(ids, mask)


@pytest.mark.parametrize("family", ["modernbert", "mpnet"])
@pytest.mark.parametrize("frozen", [False, True])
def test_distances_hold_across_holes_when_padding_is_skipped(family, frozen):
    (ours, original), ids = twins(family), torch.randint(3, 49, (3, 12))
    mask = torch.tensor([[0, 0, 1, 1, 0, 0, 0, 1, 0, 1, 1, 0], [0] * 7 + [1] * 5, [1] * 3 + [0] * 9])
    (vitfast.freeze if frozen else vitfast.fuse)(ours, skip_padding=True)
    assert_close(ours(ids, mask)[0], original(ids, mask)[0] * mask[..., None])


def test_skip_padding_stays_until_it_is_set_again():
    (ours, original), inputs = twins("bert"), inputs_for("bert")
    vitfast.fuse(vitfast.freeze(vitfast.fuse(ours, skip_padding=True)))
    assert not ours(**inputs)[0][MASK == 0].any()
    assert_close(vitfast.fuse(ours, skip_padding=False)(**inputs)[0], original(**inputs)[0])


HEADS = "MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering"


@pytest.mark.parametrize("family", TEXT_FAMILIES)
@torch.no_grad()
def test_every_head_passes_our_keywords_on(family):
    heads = [f"For{head}" for head in HEADS if hasattr(transformers, f"{FAMILIES[family][0]}For{head}")]
    for head in heads:
        ours, seen = twins(family, head)[0], []
        ours.base_model.register_forward_pre_hook(
            lambda _, __, given, seen=seen: seen.append(given), with_kwargs=True
        )
        ours(**inputs_for(family), skip_padding=True)
        assert seen[0]["skip_padding"] is True, head
