"""From pictures to labels, with a published ViT."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

import vitfast
from vitfast.io import load_complete
from vitfast.labelling import load_config, load_processor
from vitfast.vit._models import ViTForImageClassification
from vitfast.vit._rollout import lit, rollout


class Classifier:
    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, precision: str | None = None
    ) -> None:
        model = load_complete(ViTForImageClassification, name, config=load_config(name, "vit"), dtype=dtype)
        self.model = vitfast.freeze(model.to(device), precision=precision)
        self.processor = load_processor(name)

    def prepare(self, image: Image.Image) -> Tensor:
        """(1,C,H,W). A batch is kept in this form, because the pictures themselves may be huge."""
        image = image.convert("L") if self.model.config.num_channels == 1 else image
        return self.processor(image, return_tensors="pt").pixel_values

    @torch.inference_mode()
    def top(self, prepared: Sequence[Tensor], count: int) -> list[list[dict[str, Any]]]:
        if not prepared:
            return []
        config = self.model.config
        logits = self.model(torch.cat(list(prepared)).to(self.model.device)).logits.float()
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
        pixels, patch = self.prepare(image), self.model.vit.embeddings.patch_embeddings.patch_size
        attentions = self.model(pixels.to(self.model.device), output_attentions=True).attentions
        return lit(image, rollout(attentions).view(pixels.shape[2] // patch[0], -1))
