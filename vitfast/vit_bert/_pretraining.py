"""Pre-training, as a task of the training loop."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vitfast.labelling import IMAGE_HEAD, ImageFolder, Labeller
from vitfast.training import Batch, FineTuning, HeldOut, Recipe, Run, fingerprint
from vitfast.vit_bert._distillation import (
    UNLABELLED,
    Blend,
    ImageTeacher,
    TextTeacher,
    cross_entropy,
)
from vitfast.vit_bert._masking import IterativeMasking
from vitfast.vit_bert._model import MASKED_TOKENS, ViTBert
from vitfast.vit_bert._text import NEXT_SENTENCE, MaskedText, text_inputs


class Pretraining(FineTuning):
    """Every step has a batch of `data`, the images, and one of text.

    A kind that has no teacher learns from its labels alone. With no `masking`, the two gradients add.
    """

    data: ImageFolder
    model: ViTBert

    def __init__(
        self,
        labeller: Labeller,
        images: ImageFolder,
        held_out: Sequence[HeldOut],
        options: Recipe,
        *,
        text: MaskedText,
        text_batch_size: int | None,
        image_teacher: ImageTeacher | None,
        text_teacher: TextTeacher | None,
        blend: Blend,
        masking: IterativeMasking | None,
        only: str | None,
    ) -> None:
        super().__init__(labeller, images, held_out, options)
        self.text, self.text_batch_size = text, text_batch_size
        self.image_teacher, self.text_teacher = image_teacher, text_teacher
        self.blend, self.masking, self.only = blend, masking, only
        self._shares: tuple[int, dict[str, float]] = (-1, {})  # as of so many updates of the mask

    def batches(self, run: Run) -> Iterator[object]:
        for teacher in (self.image_teacher, self.text_teacher):
            if teacher is not None:
                teacher.to(run.device)
        texts = run.batches(self.text, self.text.collate, self.text_batch_size)
        images = super().batches(run)  # both are made, so that a baseline sees its kind in the same order
        return {"text": texts, "images": images, None: zip(texts, images, strict=True)}[self.only]

    def step(self, batches: Sequence[Any], run: Run) -> Mapping[str, Tensor | float]:
        if self.only:
            return super().step(batches, run)
        texts, images = zip(*batches, strict=True)
        with run.no_sync():
            values = dict(super().step(texts, run))
        if self.masking is None:
            return values | dict(super().step(images, run))
        with self.masking.image_gradients():
            values |= super().step(images, run)
        if self._shares[0] != self.masking.updates:
            self._shares = self.masking.updates, self._shares_by_layer(self.masking)
        return values | {"sparsity": self.masking.sparsity} | self._shares[1]

    def losses(self, batch: Batch) -> Mapping[str, Tensor]:
        return self._image_losses(batch) if "pixel_values" in batch else self._text_losses(batch)

    def recipe(self) -> Recipe:
        teachers = {"the image teacher": self.image_teacher, "the text teacher": self.text_teacher}
        found = {name: fingerprint(teacher) for name, teacher in teachers.items()}
        return super().recipe() | found | self.text.recipe() | {"only": self.only}

    def state_dict(self) -> dict[str, Any]:
        return {} if self.masking is None else {"masking": self.masking.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.masking is not None:
            self.masking.load_state_dict(state["masking"])

    def _shares_by_layer(self, masking: IterativeMasking) -> dict[str, float]:
        """Of each layer's weights, the share that learns from images."""
        shared = [param for param in self.model.encoder.parameters() if param.requires_grad]
        masks, shares = dict(zip(shared, masking.mask.to_dense(), strict=True)), {}
        for index, layer in enumerate(self.model.encoder.layers):
            if own := [masks[param].flatten() for param in layer.parameters() if param in masks]:
                shares[f"sparsity/layer_{index:02}"] = 1 - int(torch.cat(own).sum()) / sum(map(len, own))
        return shares

    def _image_losses(self, batch: Batch) -> dict[str, Tensor]:
        output = self.model(**batch, head=IMAGE_HEAD, head_only=True)
        if self.image_teacher is None:
            return {"image_loss": output.loss}
        targets = self.image_teacher(batch["pixel_values"])
        task, distillation = self.blend(output.loss, output.logits, targets, batch["labels"])
        return {"image_loss": task, "image_distillation_loss": distillation}

    def _text_losses(self, batch: Batch) -> dict[str, Tensor]:
        inputs, labels = text_inputs(batch), batch["labels"]
        output = self.model(**inputs, head=MASKED_TOKENS, head_only=True)
        losses = {"text_loss": output.loss}
        if self.text_teacher is not None:
            targets = self.text_teacher(**inputs)
            losses["text_loss"], losses["text_distillation_loss"] = self.blend(
                output.loss, output.logits, targets, labels[labels != UNLABELLED]
            )
        if self.text.next_sentence:
            logits = self.model.heads[NEXT_SENTENCE](output.class_token)
            losses["next_sentence_loss"] = cross_entropy(logits, batch["next_sentence_label"])
        return losses
