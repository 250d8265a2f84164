"""ViT-BERT as the commands see it."""

from collections.abc import Sequence

from torch import Tensor, nn

from vitfast.labelling import Labeller
from vitfast.training import Batch


class NamedHeads(Labeller):
    def classes(self, head: str) -> list[str] | None:
        return self.model.config.heads.get(head)

    def add_head(self, head: str, classes: Sequence[str]) -> None:
        self.model.add_head(head, classes)

    def name_classes(self, head: str, classes: Sequence[str]) -> None:
        self.model.config.heads = {**self.model.config.heads, head: list(classes)}

    def output_layers(self, head: str) -> Sequence[nn.Module]:
        return [layer for layer in self.model.heads[head].modules() if isinstance(layer, nn.Linear)][-1:]

    def logits(self, inputs: Batch, head: str) -> Tensor:
        return self.model(**inputs, head=head, head_only=True).logits
