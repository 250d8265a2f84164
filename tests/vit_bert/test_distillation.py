import pytest
import torch
import transformers
from torch.nn import functional as F

import vitfast.bert
from tests.support.twins import assert_close, text_batch, tiny_bert, twins
from tests.vit_bert.world import COLOURS, bert, vit
from vitfast.labelling import match_classes
from vitfast.vit import ViT
from vitfast.vit_bert import ImageTeacher, TextTeacher, distillation_loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("alpha", "temperature", "scale_kl"), [(0, 1, False), (0.3, 2, False), (1, 4, True)])
def test_loss_follows_the_formula(dtype, alpha, temperature, scale_kl):
    student, teacher = (torch.randn(2, 3, 5).to(dtype).requires_grad_() for _ in range(2))
    labels = torch.tensor([[1, -100, 4], [-100, -100, 0]])
    loss = distillation_loss(student, teacher, labels, alpha, temperature, scale_kl=scale_kl)
    loss.backward()

    exact, rows = student.detach().double().requires_grad_(), labels != -100
    q, p = (exact[rows] / temperature).softmax(1), (teacher.detach().double()[rows] / temperature).softmax(1)
    kl = (p * (p / q).log()).sum(1).mean() * (temperature**2 if scale_kl else 1)
    expected = (1 - alpha) * F.cross_entropy(exact[rows], labels[rows]) + alpha * kl
    expected.backward()
    assert_close(loss, expected.float())
    assert_close(student.grad.float(), exact.grad.float(), 2e-5 if dtype == torch.float32 else 2**-8)
    assert teacher.grad is None


def test_no_labels_and_ruled_out_classes_give_finite_results():
    student, teacher = torch.zeros(1, 2, requires_grad=True), torch.tensor([[0, -torch.inf]])
    assert distillation_loss(student, teacher, torch.tensor([-100]), 0.5, 1) == 0
    (loss := distillation_loss(student, teacher, torch.tensor([0]), 1, 1)).backward()
    assert_close(loss, torch.tensor(2.0).log())
    assert student.grad.tolist() == [[-0.5, 0.5]]


@pytest.mark.parametrize(
    ("classes", "alpha", "temperature", "message"),
    [(3, 0.5, 1, "teacher_logits"), (2, 1.5, 1, "alpha"), (2, 0.5, 0, "temperature")],
)
def test_bad_arguments_are_named(classes, alpha, temperature, message):
    with pytest.raises(ValueError, match=message):
        distillation_loss(torch.zeros(1, 2), torch.zeros(1, classes), torch.tensor([0]), alpha, temperature)


@pytest.mark.parametrize("kind", [vitfast.bert.BertForMaskedLM, vitfast.bert.BertForPreTraining])
def test_text_teachers_are_frozen_and_read_masked_positions(kind):
    models, batch = twins(kind, tiny_bert(hidden_dropout_prob=0.5)), text_batch()
    labels = torch.where(torch.rand(3, 7) < 0.4, 1, -100)
    expected = models[1].eval()(**batch)[0][labels != -100]
    for model in models:
        teacher = TextTeacher(model).train()
        assert_close(teacher(**batch, labels=labels), expected)
        assert not any(parameter.requires_grad for parameter in model.parameters())


def test_image_teacher_gets_its_own_size_normalisation_and_order():
    model = vit(["Red", "blue, navy", "green"], image_size=8, num_channels=1)
    teacher = ImageTeacher(model, COLOURS, mean=[0.2], std=[0.4])
    pure_red = torch.tensor([1.0, -1, -1])[None, :, None, None].expand(1, 3, 12, 12)
    expected = model(torch.full((1, 1, 8, 8), (0.299 - 0.2) / 0.4)).logits
    assert_close(teacher(pure_red), expected[:, [1, 2, 0]])


def test_keyword_vit_can_teach():
    model = ViT(image_size=10, patch_size=2, num_classes=3, dim=16, depth=1, heads=2, mlp_dim=16)
    images = torch.randn(2, 3, 10, 10)
    assert_close(ImageTeacher(model, COLOURS)(images), model(images))


@pytest.mark.parametrize(
    ("classes", "labels", "order"),
    [
        (["ankle_boot", "T-shirt_top"], ["T-shirt/top", "Ankle boot"], [1, 0]),
        (["1", "0"], ["cat", "dog"], [1, 0]),
        (["0", "1"], ["1", "0"], [1, 0]),
        (["n01440764", "n01443537"], ["tench", "goldfish"], [0, 1]),
        (["cat", "dog"], ["LABEL_0", "LABEL_1"], [0, 1]),
    ],
)
def test_classes_are_matched(classes, labels, order):
    assert match_classes(classes, labels, "it") == order


def test_unfit_teachers_are_refused():
    with pytest.raises(ValueError, match="no class of its own for 'red'"):
        ImageTeacher(vit(["blue", "green", "pink"]), COLOURS)
    with pytest.raises(ValueError, match="has 3 classes, but the data has 2"):
        ImageTeacher(vit(), COLOURS[:2])
    with pytest.raises(ValueError, match="needs a classifier"):
        ImageTeacher(bert(), COLOURS)
    with pytest.raises(ValueError, match="vocabulary head"):
        TextTeacher(transformers.BertModel(tiny_bert()))
