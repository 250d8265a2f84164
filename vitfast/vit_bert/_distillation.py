"""Learning from a frozen ViT and a frozen BERT."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from vitfast.bert import BertModel
from vitfast.labelling import match_classes
from vitfast.ops import check_number, check_tensor

UNLABELLED = -100

_LUMA = (0.299, 0.587, 0.114)  # as Pillow's conversion to grey


def distillation_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    alpha: float,
    temperature: float,
    *,
    scale_kl: bool = False,
) -> Tensor:
    """(1 - alpha) * cross-entropy + alpha * KL(teacher || student), as a mean over the labelled rows.

    The KL is between the softmaxes of both logits divided by `temperature`. The teacher gets no gradient.

    Args:
        student_logits, teacher_logits: (..., classes). Half precision is widened to float32.
        labels: (...), with -100 for rows to leave out. If all are left out, the loss is zero.
        alpha: the teacher's share of the loss, from 0 to 1.
        temperature: above 1, it softens both distributions.
        scale_kl: multiply the KL by temperature², which keeps its gradient's size as the temperature rises.
    """
    check_tensor("student_logits", student_logits)
    hard = cross_entropy(student_logits, labels)
    return torch.add(*Blend(alpha, temperature, scale_kl)(hard, student_logits, teacher_logits, labels))


@dataclass(frozen=True)
class Blend:
    """The two weighted parts of `distillation_loss`, for a caller who has the cross-entropy already."""

    alpha: float
    temperature: float
    scale_kl: bool

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, 0, 1)
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, not {self.temperature}")

    def __call__(
        self, hard: Tensor, student: Tensor, teacher: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        check_tensor("teacher_logits", teacher, student.shape, device=student.device)
        log_student, log_teacher = (
            F.log_softmax(_widened(logits) / self.temperature, dim=-1)
            for logits in (student, teacher.detach())
        )
        log_teacher.clamp_(min=-1e30)  # so that a class which the teacher rules out adds zero, not NaN
        labelled = labels != UNLABELLED
        rows = F.kl_div(log_student, log_teacher, reduction="none", log_target=True).sum(dim=-1)
        total = rows.where(labelled, 0).sum()
        weight = self.alpha * (self.temperature**2 if self.scale_kl else 1)
        return (1 - self.alpha) * hard, weight * total / labelled.sum().clamp(min=1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over labelled rows; zero, where torch gives NaN, if there are none."""
    check_tensor("labels", labels, logits.shape[:-1], (torch.int64,), logits.device)
    total = F.cross_entropy(_widened(logits).reshape(-1, logits.shape[-1]), labels.flatten(), reduction="sum")
    return total / (labels != UNLABELLED).sum().clamp(min=1)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class _Teacher(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class TextTeacher(_Teacher):
    """Gives a frozen BERT's predictions of the masked tokens.

    Args:
        model: a `BertForMaskedLM` or `BertForPreTraining`, of transformers or vitfast.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        if not hasattr(getattr(model, "cls", None), "predictions"):
            raise ValueError(
                f"a text teacher needs BERT's vocabulary head, and {type(model).__name__} has none"
            )
        super().__init__(model)

    @torch.no_grad()
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor,
    ) -> Tensor:
        """(labelled positions, vocabulary), as the student's "masked_tokens" head gives them.

        Args:
            input_ids, attention_mask, token_type_ids: (batch, tokens), as BERT takes them.
            labels: (batch, tokens), with -100 where nothing is predicted.
        """
        bert, rows = self.model.bert, labels != UNLABELLED
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        hidden = bert(**inputs, _rows=rows)[0] if isinstance(bert, BertModel) else bert(**inputs)[0][rows]
        return self.model.cls.predictions(hidden)


class ImageTeacher(_Teacher):
    """Gives a frozen ViT's predictions of the student's classes.

    Args:
        model: a `ViTForImageClassification`, of transformers or vitfast, or a `vitfast.vit.ViT`.
        classes: the student's classes. The teacher must have the same, in any order; its logits come in this.
        mean, std: the normalisation that the teacher was trained with, of pixels between 0 and 1.
    """

    mean: Tensor
    std: Tensor
    order: Tensor

    def __init__(
        self,
        model: PreTrainedModel,
        classes: Sequence[str],
        mean: float | Sequence[float] = 0.5,
        std: float | Sequence[float] = 0.5,
    ) -> None:
        if hasattr(model, "classifier"):
            labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
        elif hasattr(model, "mlp_head"):
            labels = [f"LABEL_{index}" for index in range(model.mlp_head[-1].out_features)]
        else:
            raise ValueError(f"an image teacher needs a classifier, and {type(model).__name__} has none")
        order = match_classes(classes, labels, "the image teacher")
        super().__init__(model)
        device = next(model.parameters()).device
        self.register_buffer("order", torch.tensor(order, device=device))
        self.register_buffer("mean", torch.tensor(mean, device=device).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, device=device).view(-1, 1, 1))

    @torch.no_grad()
    def forward(self, pixel_values: Tensor) -> Tensor:
        """The logits, (batch, classes).

        Args:
            pixel_values: the student's, which lie between -1 and 1. A teacher with a `config` is given them
                at its own size and number of channels.
        """
        pixels = (pixel_values.float() + 1) / 2
        if (config := getattr(self.model, "config", None)) is not None:
            size = (
                (config.image_size,) * 2 if isinstance(config.image_size, int) else tuple(config.image_size)
            )
            if pixels.shape[2:] != size:
                pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
            if (pixels.shape[1], config.num_channels) == (3, 1):
                pixels = (pixels * pixels.new_tensor(_LUMA)[:, None, None]).sum(dim=1, keepdim=True)
            pixels = pixels.expand(-1, config.num_channels, -1, -1)
        output = self.model(((pixels - self.mean) / self.std).to(next(self.model.parameters()).dtype))
        return (output if isinstance(output, Tensor) else output[0])[:, self.order]
