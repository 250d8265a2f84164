"""From pictures to labels, with a published classifier."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils.data import default_collate

import vitfast
from vitfast.io import check_finite, loading
from vitfast.labelling import Pixels, load_classifier, load_config, load_processor, vision_config
from vitfast.training import Batch
from vitfast.vit._pooled import classifier_kind
from vitfast.vit._rollout import lit, rollout


class Classifier:
    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, precision: str | None = None
    ) -> None:
        config = load_config(name)
        model, _ = load_classifier(classifier_kind(name, config), name, config, to_train=False, dtype=dtype)
        self.name, self.device, self.dtype = name, device, dtype
        self.model = vitfast.freeze(vitfast.fuse(model).to(device), precision=precision)
        processor = load_processor(name)
        with loading(name, "image processor"):
            # A batch is kept as this gives it, because the pictures themselves may be huge.
            self.prepare = Pixels(processor, getattr(vision_config(config), "num_channels", 3))

    @property
    def can_draw(self) -> bool:
        """Rollout follows a class token, which must be the only one beside the patches."""
        return self.model.config.model_type == "vit"

    @torch.inference_mode()
    def top(self, prepared: Sequence[Batch], count: int) -> list[list[dict[str, Any]]]:
        if not prepared:
            return []
        config = self.model.config
        logits = check_finite(self.model(**self._batch(prepared)).logits.float(), self.name)
        independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        scores, indices = (logits.sigmoid() if independent else logits.softmax(1)).topk(
            min(count, config.num_labels)
        )
        return [
            [{"label": config.id2label[index], "score": score} for index, score in zip(*row, strict=True)]
            for row in zip(indices.tolist(), scores.tolist(), strict=True)
        ]

    @torch.inference_mode()
    def draw(self, image: Image.Image) -> Image.Image:
        """The picture, lit where the model looks."""
        batch, patch = (
            self._batch([self.prepare(image)]),
            self.model.vit.embeddings.patch_embeddings.patch_size,
        )
        attentions = self.model(**batch, output_attentions=True).attentions
        return lit(image, rollout(attentions).view(batch["pixel_values"].shape[2] // patch[0], -1))

    def _batch(self, prepared: Sequence[Batch]) -> Batch:
        batch = {name: values.to(self.device) for name, values in default_collate(list(prepared)).items()}
        return batch | {"pixel_values": batch["pixel_values"].to(self.dtype)}
