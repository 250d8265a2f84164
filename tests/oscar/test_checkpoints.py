"""Checkpoints, the config, the tokenizer and the optimizer, as Oscar's scripts use them."""

import json
import math
import pickle
import re

import pytest
import torch
import transformers

from tests.support.oscar import WIDTH, tiny_config, tiny_model
from tests.support.twins import tiny_bert
from vitfast import oscar
from vitfast.io import load_complete

WORDS, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cafe", "dog", "##s", "do", "not", "'", "s", "."]


def load(model_class, weights, **changes):
    config = tiny_config(**changes)
    return model_class.from_pretrained("", config=config, state_dict=weights, output_loading_info=True)


@pytest.mark.parametrize("safe", [True, False])
def test_round_trip_over_an_earlier_checkpoint(tmp_path, safe):
    tiny_model(oscar.BertImgForPreTraining).save_pretrained(tmp_path, safe_serialization=not safe)
    model = tiny_model(oscar.BertImgForPreTraining, my_field=[1])
    model.save_pretrained(tmp_path, safe_serialization=safe)
    loaded = load_complete(oscar.BertImgForPreTraining, tmp_path)
    assert loaded.config == model.config
    assert not loaded.training
    assert loaded.get_parameter(DECODER) is loaded.get_parameter(WORDS)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_plain_bert_starts_a_model_and_the_rest_is_named(tmp_path, caplog):
    (bert := transformers.BertForPreTraining(tiny_bert())).save_pretrained(tmp_path)
    model = oscar.BertForImageCaptioning.from_pretrained(tmp_path, img_feature_dim=WIDTH)
    assert "random: bert.img_embedding.weight, bert.img_embedding.bias\n" in caplog.text
    assert torch.equal(model.get_parameter(DECODER), bert.get_parameter(WORDS))
    with pytest.raises(ValueError, match=r"leave bert\.img_embedding"):
        load_complete(oscar.BertForImageCaptioning, tmp_path, img_feature_dim=WIDTH)


def test_the_captioning_head_of_2020():
    weights = tiny_model(oscar.BertForImageCaptioning).state_dict()
    old = {key.removeprefix("cls.predictions."): value for key, value in weights.items()}
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): old[key] for key in old
    }
    del old["bias"]
    model, report = load(oscar.BertForImageCaptioning, old)
    assert report["missing_keys"] == report["unexpected_keys"] == []
    weights["cls.predictions.bias"].zero_()
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_a_tied_decoder_wins_and_freezes_with_the_words():
    weights = tiny_model(oscar.BertForImageCaptioning).state_dict()
    with pytest.warns(UserWarning, match="makes one overwrite the other"):
        model, _ = load(oscar.BertForImageCaptioning, weights, tie_weights=True, freeze_embedding=True)
    assert torch.equal(model.get_parameter(WORDS), weights[DECODER])
    assert not model.get_parameter(DECODER).requires_grad
    model, _ = load(oscar.BertImgForPreTraining, weights, torchscript=True)
    assert model.get_parameter(DECODER) is not model.get_parameter(WORDS)


@pytest.mark.parametrize("model_class", [oscar.BertForImageCaptioning, oscar.BertImgForPreTraining])
def test_a_decoder_of_its_own_stays_apart_unless_the_config_ties_it(model_class):
    weights = tiny_model(oscar.BertForImageCaptioning).state_dict()
    model, _ = load(model_class, weights)
    assert all(torch.equal(model.get_parameter(key), weights[key]) for key in (WORDS, DECODER))


def test_hub_options_go_to_the_hub_and_into_no_file(tmp_path, monkeypatch):
    tiny_model(oscar.BertImgModel).save_pretrained(hub := tmp_path / "hub")
    (hub / "vocab.txt").write_text("\n".join(TOKENS))
    older = json.loads((hub / "config.json").read_text()) | {"token": "hf_older"}
    (hub / "config.json").write_text(json.dumps(older))
    options, asked = {"token": "hf_secret", "revision": "v2", "local_files_only": True}, []

    def cached_file(repository, name, **given):
        asked.append(given)
        return hub / name if (hub / name).exists() else None

    monkeypatch.setattr("vitfast.oscar._files.cached_file", cached_file)
    for kind in (oscar.BertImgModel, oscar.BertConfig, oscar.BertTokenizer):
        asked.clear()
        kind.from_pretrained("owner/name", **options).save_pretrained(out := tmp_path / kind.__name__)
        assert asked
        assert all(given.items() >= options.items() for given in asked)
        assert not any(re.search(rb"hf_|revision|local_files", path.read_bytes()) for path in out.iterdir())


def test_only_the_contrast_head_may_change_shape():
    weights = tiny_model(oscar.BertImgForPreTraining).state_dict()
    _, report = load(oscar.BertImgForPreTraining, weights, num_contrast_classes=3)
    assert report["missing_keys"] == ["cls.seq_relationship.weight", "cls.seq_relationship.bias"]
    with pytest.raises(RuntimeError, match=r"img_embedding.weight of shape \(32, 10\)"):
        load(oscar.BertImgForPreTraining, weights, img_feature_dim=11)


def test_bad_checkpoints(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such folder"):
        oscar.BertImgModel.from_pretrained(tmp_path / "absent")
    tiny_config().save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"holds no model\.safetensors"):
        oscar.BertImgModel.from_pretrained(tmp_path)
    torch.save({"weight": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than weights"):
        oscar.BertImgModel.from_pretrained(tmp_path)


def test_tokenizer(tmp_path):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(TOKENS).encode("utf-8-sig"))
    tokenizer = oscar.BertTokenizer.from_pretrained(tmp_path)
    assert " ".join(tokenizer.tokenize("A Café [MASK] dogs, x")) == "a cafe [MASK] dog ##s [UNK] [UNK]"
    ids = [tokenizer.cls_token_id, *tokenizer.encode("a dog's dogs do not."), 3, 0]
    assert tokenizer.decode(torch.tensor(ids), skip_special_tokens=True) == "a dog's dogs don't."

    cased = oscar.BertTokenizer(tmp_path / "vocab.txt", do_lower_case=False)
    assert cased.add_tokens(["zebra", "dog"]) == 1
    cased.save_pretrained(tmp_path / "cased")
    loaded = pickle.loads(pickle.dumps(oscar.BertTokenizer.from_pretrained(tmp_path / "cased")))
    assert loaded.encode("A zebra") == [1, len(TOKENS)]


@pytest.mark.parametrize("correct_bias", [True, False])
def test_adamw_follows_the_2019_rule(correct_bias):
    params = [torch.randn(5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    expected = [{"p": param.detach().clone(), "m": 0, "v": 0, "t": 0} for param in params]
    optimizer = oscar.AdamW(params, lr=0.1, eps=0.01, weight_decay=0.5, correct_bias=correct_bias)
    schedule = oscar.WarmupLinearSchedule(optimizer, warmup_steps=2, t_total=6)
    for step, lr in enumerate([0, 0.05, 0.1, 0.075, 0.05, 0.025, 0, 0]):
        optimizer.zero_grad()
        for param, s in list(zip(params, expected, strict=True))[: 1 + step % 2]:  # the second lags behind
            param.grad = torch.randn_like(param)
            s.update(
                m=0.9 * s["m"] + 0.1 * param.grad, v=0.999 * s["v"] + 0.001 * param.grad**2, t=s["t"] + 1
            )
            size = lr * math.sqrt(1 - 0.999 ** s["t"]) / (1 - 0.9 ** s["t"]) if correct_bias else lr
            s["p"] = (s["p"] - size * s["m"] / (s["v"].sqrt() + 0.01)) * (1 - lr * 0.5)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(params, [s["p"] for s in expected])


def test_constant_schedule():
    schedule = oscar.WarmupConstantSchedule(oscar.AdamW([torch.ones(1)]), warmup_steps=2)
    assert [schedule.lr_lambdas[0](step) for step in range(4)] == [0, 0.5, 1, 1]
