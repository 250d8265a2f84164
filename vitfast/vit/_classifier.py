"""From pictures to labels, with a published ViT."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from vitfast.io import check_source, load_complete
from vitfast.vit._models import ViTForImageClassification


class Classifier:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        check_source(name)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type != "vit":
            raise ValueError(f"{name} is a {config.model_type} model, not a ViT")
        self.model = load_complete(ViTForImageClassification, name, config=config, dtype=dtype).to(device)
        self.processor = transformers.ViTImageProcessorPil.from_pretrained(name)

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
