"""What pictures and sentences have in common, as data to learn from or to label."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

Batch = dict[str, Tensor]


class Examples:
    """`labels` are indices into `classes` or, where there is one class, scores. They may be None."""

    classes: list[str]
    labels: Any

    def __len__(self) -> int:
        raise NotImplementedError

    def collate(self, examples: list[Any]) -> Batch:
        raise NotImplementedError

    def fingerprint(self) -> str:
        raise NotImplementedError

    def place(self, index: int) -> str:
        """Where an example is, for a message."""
        raise NotImplementedError

    def move_classes(self, places: Sequence[int]) -> None:
        """Give each class the index that `places` has for it."""
        if len(places) > 1:
            self.classes = [name for _, name in sorted(zip(places, self.classes, strict=True))]
            self.labels = [places[label] for label in self.labels]
