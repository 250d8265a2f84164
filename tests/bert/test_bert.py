import inspect

import pytest
import torch
import transformers

import vitfast
from tests.support.twins import (
    MASK,
    assert_close,
    assert_same_gradients,
    assert_same_loss_curve,
    assert_same_outputs,
    assert_same_step,
    text_batch,
    tiny_bert,
    twins,
)
from vitfast.bert import BertForMaskedLM, BertForPreTraining, BertForSequenceClassification, BertModel

CLASSES = [BertModel, BertForSequenceClassification, BertForMaskedLM, BertForPreTraining]


def labelled_batch(model_class, device="cpu"):
    tokens = torch.randint(50, MASK.shape).masked_fill(torch.rand(MASK.shape) < 0.6, -100)
    labels = {
        BertModel: {},
        BertForSequenceClassification: {"labels": torch.tensor([0, 2, 1])},
        BertForMaskedLM: {"labels": tokens},
        BertForPreTraining: {"labels": tokens, "next_sentence_label": torch.tensor([0, 1, 1])},
    }[model_class]
    return text_batch(device) | {name: value.to(device) for name, value in labels.items()}


@pytest.mark.parametrize("model_class", CLASSES)
def test_outputs_and_gradients(main_target, model_class):
    device = main_target.device
    assert_same_step(*twins(model_class, tiny_bert(), device), labelled_batch(model_class, device))


@pytest.mark.parametrize("model_class", CLASSES)
def test_same_signature_and_tuples(model_class):
    ours, original = twins(model_class, tiny_bert())
    assert inspect.signature(ours.forward) == inspect.signature(original.forward)
    inputs = text_batch().values()
    assert_same_outputs(ours(*inputs, return_dict=False), original(*inputs, return_dict=False))


@pytest.mark.parametrize("model_class", CLASSES)
def test_checkpoints_load_in_both_directions(model_class, tmp_path):
    ours, original = twins(model_class, tiny_bert())
    ours.save_pretrained(tmp_path / "ours")
    original.save_pretrained(tmp_path / "original")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "original" / name).read_bytes()
    loaded = model_class.from_pretrained(tmp_path / "original")
    assert_same_step(loaded, type(original).from_pretrained(tmp_path / "ours"), labelled_batch(model_class))


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"attention_mask": None, "token_type_ids": None},
        lambda: {"attention_mask": torch.ones(3, 7)},
        lambda: {"attention_mask": (torch.rand(3, 1, 7, 7) < 0.6) | torch.eye(7, dtype=torch.bool)},
        lambda: {"attention_mask": torch.randn(3, 2, 7, 7)},
        lambda: {"attention_mask": None, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]])},
        lambda: {"input_ids": None, "inputs_embeds": torch.randn(3, 7, 32)},
        lambda: {"output_hidden_states": True},
    ],
    ids=["bare", "ones", "4-D bool", "4-D additive", "restarting positions", "embeddings", "hidden states"],
)
@pytest.mark.parametrize("model_class", [BertModel, BertForSequenceClassification])
def test_forms_of_input(model_class, change):
    assert_same_step(*twins(model_class, tiny_bert()), labelled_batch(model_class) | change())


def test_three_dimensional_mask():
    ours, original = twins(BertForSequenceClassification, tiny_bert())
    ids, mask = text_batch()["input_ids"], torch.ones(3, 7, 7).tril(1) * MASK[:, None]
    assert_same_outputs(ours(ids, mask), original(ids, mask[:, None].bool()))


def test_masked_tokens_do_not_move_the_others():
    model, mask = twins(BertModel, tiny_bert())[0], torch.tensor([[1, 1, 0, 1, 0]])
    first, second = (
        model(torch.tensor([ids]), mask)[0][mask.bool()] for ids in ([1, 2, 3, 4, 5], [1, 2, 9, 4, 8])
    )
    assert torch.equal(first, second)


def test_skip_padding_gives_zeros_there():
    ours, original = twins(BertModel, tiny_bert())
    inputs = text_batch()
    found, expected = ours(**inputs, skip_padding=True), original(**inputs)
    assert_close(found.last_hidden_state, expected.last_hidden_state * MASK[..., None])
    assert_close(found.pooler_output, expected.pooler_output)


@pytest.mark.parametrize("model_class", [BertForMaskedLM, BertForPreTraining])
def test_masked_only_keeps_the_loss(main_target, model_class):
    ours, original = twins(model_class, tiny_bert(), main_target.device)
    inputs = labelled_batch(model_class, main_target.device)
    found, expected = ours(**inputs, masked_only=True), original(**inputs)
    assert_same_outputs(found[:], (expected.loss, expected[1][inputs["labels"] != -100], *expected[2:]))
    assert_same_outputs(ours(**inputs, masked_only=True, return_dict=False), found[:])
    (found.loss + expected.loss).backward()
    assert_same_gradients(ours, original)


def test_output_attentions():
    ours, original = twins(BertForSequenceClassification, tiny_bert(attn_implementation="eager"))
    assert_same_step(
        ours, original, labelled_batch(BertForSequenceClassification) | {"output_attentions": True}
    )


def test_head_mask_is_a_factor_on_a_head():
    ours, original = twins(BertModel, tiny_bert())
    inputs, head_mask = text_batch(), torch.tensor([[1.0, 0.0], [0.5, 1.0]])
    for layer, factors in zip(original.encoder.layer, head_mask, strict=True):
        layer.attention.output.dense.weight.data *= factors.repeat_interleave(16)
    assert_same_outputs(ours(**inputs, head_mask=head_mask), original(**inputs))


def test_decoder_runs_on_the_original_and_says_so():
    ours, original = twins(BertModel, tiny_bert(is_decoder=True, add_cross_attention=True))
    inputs = {"input_ids": text_batch()["input_ids"], "encoder_hidden_states": torch.randn(3, 4, 32)}
    with pytest.warns(vitfast.FallbackWarning, match="encoder_hidden_states"):
        assert_close(ours(**inputs).last_hidden_state, original(**inputs).last_hidden_state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout_keeps_the_gradients(reentrant):
    config = tiny_bert(hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2)
    plain, checkpointed = (
        twins(BertForSequenceClassification, config)[0],
        BertForSequenceClassification(config),
    )
    checkpointed.load_state_dict(plain.state_dict())
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs, saved = labelled_batch(BertForSequenceClassification), {plain: [], checkpointed: []}
    for model, tensors in saved.items():
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda x, to=tensors: to.append(x) or x, lambda x: x):
            loss = model(**inputs).loss
        loss.backward()
    assert_same_gradients(checkpointed, plain)
    assert len(saved[checkpointed]) < len(saved[plain]) / 2


@pytest.mark.parametrize("rate", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_dropout_acts_in_training_only(rate):
    ours, original = twins(BertModel, tiny_bert(**{rate: 0.3}))
    inputs = text_batch()
    ours.embeddings.eval()
    assert not torch.equal(ours(**inputs)[0], ours(**inputs)[0])
    assert_same_outputs(ours.eval()(**inputs), original.eval()(**inputs))


def test_one_graph_serves_every_mask():
    ours, original = twins(BertForSequenceClassification, tiny_bert(num_hidden_layers=1))
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    ids = torch.randint(50, (2, 5))
    for lengths in ([3, 5], [4, 1]):
        mask = torch.arange(5) < torch.tensor(lengths)[:, None]
        assert_same_outputs(compiled(ids, mask), original(ids, mask))
    assert len(graphs) == 1


def test_trains_to_the_same_loss_curve():
    batches = [text_batch() for _ in range(6)] * 8
    batches = [batch | {"labels": batch["input_ids"][:, 1] % 3} for batch in batches]
    assert_same_loss_curve(*twins(BertForSequenceClassification, tiny_bert()), batches)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": torch.ones(3, 6)}, "attention_mask must have shape"),
        ({"input_ids": None}, "exactly one of input_ids"),
        ({"input_ids": torch.ones(7).long()}, "input_ids must have a batch"),
        ({"input_ids": torch.ones(3, 513).long()}, "input_ids has 513 tokens"),
        ({"masked_only": True}, "needs labels"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        BertForMaskedLM(tiny_bert())(**text_batch() | change)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google/bert_uncased_L-2_H-128_A-2", "google-bert/bert-base-uncased"])
def test_published_bert(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    texts = [
        "The capital of France is [MASK].",
        "A second, rather longer sentence makes the first one padded.",
    ]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    masked = inputs["input_ids"] == tokenizer.mask_token_id
    inputs["labels"] = torch.where(masked, tokenizer.convert_tokens_to_ids("paris"), -100)
    ours, original = BertForMaskedLM.from_pretrained(name), transformers.BertForMaskedLM.from_pretrained(name)
    assert_same_step(ours, original, inputs, 1e-4)
    assert_close(ours(**inputs, masked_only=True).logits, original(**inputs).logits[masked], 1e-4)
