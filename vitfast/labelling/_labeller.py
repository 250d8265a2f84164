"""A model as the commands see it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from vitfast.labelling._names import same_classes
from vitfast.labelling._pixels import Pixels
from vitfast.labelling._record import Record, write_record
from vitfast.training import Batch, Recipe, config_recipe, fingerprint

IMAGE_HEAD, TEXT_HEAD = "image", "text"


class Labeller:
    """It reads text if it has a tokenizer, and pictures if it has `pixels`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        pixels: Pixels | None = None,
    ) -> None:
        self.model, self.tokenizer, self.pixels = model, tokenizer, pixels
        self.record: Record = {}

    def classes(self, head: str) -> list[str] | None:
        """None, unless the model has a trained head of this name."""
        raise NotImplementedError

    def add_head(self, head: str, classes: Sequence[str]) -> None:
        raise NotImplementedError

    def name_classes(self, head: str, classes: Sequence[str]) -> None:
        raise NotImplementedError

    def output_layers(self, head: str) -> Sequence[nn.Module]:
        raise NotImplementedError

    def logits(self, inputs: Batch, head: str) -> Tensor:
        raise NotImplementedError

    def places_of(self, classes: Sequence[str], head: str) -> list[int] | None:
        """The head's index of each class, if it has been trained on just these."""
        return None if (own := self.classes(head)) is None else same_classes(classes, own)

    def prepare_head(self, head: str, classes: Sequence[str]) -> None:
        """One that has these classes keeps its weights, in their order and under their spelling."""
        if (places := self.places_of(classes, head)) is None:
            self.add_head(head, classes)
            return
        with torch.no_grad():
            for weight in (weight for layer in self.output_layers(head) for weight in layer.parameters()):
                weight.copy_(weight[places])
        self.name_classes(head, classes)

    def recipe(self) -> Recipe:
        """What the model brings to a run, besides the weights and the image processor, which it keeps."""
        vocabulary = fingerprint(self.tokenizer and self.tokenizer.get_vocab())
        return config_recipe(self.model.config) | {"the vocabulary": vocabulary}

    def save(self, folder: Path) -> None:
        for part in (self.model, self.tokenizer, self.pixels.processor if self.pixels else None):
            if part is not None:
                part.save_pretrained(folder)
        write_record(folder, self.record)
