import copy
import pickle

import pytest
import torch
import transformers

import vitfast
from tests.support.twins import assert_close, text_batch, tiny_bert, tiny_vit, twins
from vitfast.bert import BertForMaskedLM, BertForSequenceClassification
from vitfast.nn import _sublayers
from vitfast.vit import ViTForImageClassification

CASES = {
    "vit": lambda: (ViTForImageClassification, tiny_vit(), {"pixel_values": torch.randn(30, 3, 12, 12)}),
    "vit without qkv bias": lambda: (
        ViTForImageClassification,
        tiny_vit(qkv_bias=False),
        {"pixel_values": torch.randn(2, 3, 12, 12)},
    ),
    "bert": lambda: (BertForSequenceClassification, tiny_bert(hidden_dropout_prob=0.5), text_batch()),
    "tied weights": lambda: (BertForMaskedLM, tiny_bert(), text_batch()),
}


def frozen_twins(case="bert", device="cpu"):
    model_class, config, inputs = CASES[case]()
    ours, original = twins(model_class, config, device)
    assert vitfast.freeze(ours) is ours
    return ours, original.eval(), {name: value.to(device) for name, value in inputs.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_same_answers(case, device):
    ours, original, inputs = frozen_twins(case, device)
    expected = original(**inputs).logits
    for _ in range(2):
        assert_close(ours(**inputs).logits, expected)
        with torch.autocast(device, torch.bfloat16):
            assert_close(ours(**inputs).logits.float(), expected, 0.1)
    assert not ours(**inputs).logits.requires_grad


def test_q_k_and_v_are_one_product(monkeypatch):
    ours, _, inputs = frozen_twins("tied weights")
    shapes, linear = [], _sublayers.linear
    monkeypatch.setattr(
        _sublayers,
        "linear",
        lambda x, w, *args, **kwargs: shapes.append(w.shape) or linear(x, w, *args, **kwargs),
    )
    ours(**inputs)
    assert shapes == [(96, 32), (32, 32), (48, 32), (32, 48)] * 2


def test_later_changes_to_the_weights_are_seen():
    ours, _, inputs = frozen_twins()
    ours(**inputs)
    _, other, _ = frozen_twins()
    ours.load_state_dict(other.state_dict())
    assert_close(ours(**inputs).logits, other(**inputs).logits)
    assert ours.bfloat16()(**inputs).logits.dtype == torch.bfloat16


def test_copies_and_checkpoints(tmp_path):
    ours, _, inputs = frozen_twins()
    expected = ours(**inputs).logits
    ours.save_pretrained(tmp_path)
    loaded = transformers.BertForSequenceClassification.from_pretrained(tmp_path)
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), loaded):
        assert_close(clone(**inputs).logits, expected)


def test_gradients_still_reach_an_input():
    ours, original, inputs = frozen_twins("vit")
    with torch.inference_mode():
        ours(**inputs)
    pixels = inputs["pixel_values"].requires_grad_()
    assert_close(*(torch.autograd.grad(model(pixels).logits.sum(), pixels)[0] for model in (ours, original)))


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="model must be"):
        vitfast.freeze("google/vit-base-patch16-224")
