"""Pre-training: masked tokens, and telling a matched triple from one with other tags or other text."""

import random
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vitfast.oscar._data.corpus import Corpus, Entry
from vitfast.oscar._inputs import Example
from vitfast.oscar._losses import IGNORED
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._tasks.split import Split, Training
from vitfast.training import Run

MATCHED, OTHER_TAGS, OTHER_TEXT = 0, 1, 2  # the released code's numbers; the paper swaps the last two

_POLLUTED_SHARE, _MOST_DRAWS = 0.5, 1000


def contrast_classes(texta_false_prob: float) -> int:
    if not 0 <= texta_false_prob <= _POLLUTED_SHARE:
        raise ValueError(f"texta_false_prob must be from 0 to {_POLLUTED_SHARE}, not {texta_false_prob}")
    return 3 if 0 < texta_false_prob < _POLLUTED_SHARE else 2


class Triples(Split):
    def read(self) -> None:
        self.images = Corpus(self.path, self.options.data_dir)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Example:
        corpus, share = self.images, self.options.texta_false_prob
        entry = text = tags = corpus[index]
        label = MATCHED
        if (dice := random.random()) < share:
            text, label = self._of_another_image(entry), min(OTHER_TEXT, contrast_classes(share) - 1)
        elif dice < _POLLUTED_SHARE:
            tags, label = self._of_another_image(entry), OTHER_TAGS
        example = self.inputs.masked_pair(text.text, corpus.image(entry, corpus.names(tags)))
        return {**example, "next_sentence_label": torch.tensor(label)}

    def predict(self, pipeline: Pipeline, run: Run, batch_size: int) -> list[Any]:
        def count(batch: Example) -> list[list[int]]:
            labels, classes = batch["masked_lm_labels"], batch.pop("next_sentence_label")
            tokens, contrast = pipeline.model(**batch, masked_only=True)[:2]
            hits = tokens.argmax(dim=1) == labels[labels != IGNORED], contrast.argmax(dim=1) == classes
            return [[number for right in hits for number in (int(right.sum()), len(right))]]

        return run.map(count, self, self.collate, batch_size)

    def score(self, predictions: list[Any]) -> dict[str, float]:
        right_tokens, tokens, right_classes, classes = map(sum, zip(*predictions, strict=True))
        return {"token_accuracy": right_tokens / max(tokens, 1), "contrast_accuracy": right_classes / classes}

    def _of_another_image(self, entry: Entry) -> Entry:
        for _ in range(_MOST_DRAWS):
            if (other := self.images[random.randrange(len(self))]).image != entry.image:
                return other
        raise ValueError(f"{self.path}: the corpus needs rows of more images than {entry.image}")


class Pretraining(Training):
    def losses(self, batch: Example) -> Mapping[str, Tensor]:
        total, *_, tokens = self.model(**batch, masked_only=True)
        return {"token_loss": tokens, "contrast_loss": total - tokens}

    def recipe(self) -> dict[str, Any]:
        return {**super().recipe(), "texta_false_prob": self.data.options.texta_false_prob}
