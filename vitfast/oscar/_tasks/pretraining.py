"""Pre-training: masked tokens, and telling a matched triple from one with other tags or other text."""

import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from vitfast.io import check_finite
from vitfast.oscar._config import BertConfig
from vitfast.oscar._data.corpus import Entry, open_corpus
from vitfast.oscar._inputs import POLLUTED_SHARE, Example
from vitfast.oscar._losses import IGNORED
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._tasks.split import TaskFile, Training
from vitfast.training import Recipe, Run, fingerprint

MATCHED, OTHER_TAGS, OTHER_TEXT = 0, 1, 2  # the released code's numbers; the paper swaps the last two
TEXT_OR_TAGS, TAGS, ANSWER = 0, 1, 2  # textb_sample_mode: what takes the place of a triple's tags

_MOST_DRAWS = 1000
_CORPORA = "", "extra_"  # before the names of their losses


def contrast_classes(texta_false_prob: float) -> int:
    return 3 if 0 < texta_false_prob < POLLUTED_SHARE else 2


class Triples(TaskFile[list[int]]):
    def read(self) -> None:
        self._other_text = contrast_classes(self.setup.layout.texta_false_prob) - 1  # until a model has a say
        self.images = open_corpus(self.path, self.options.data_dir)
        if self.setup.layout.textb_sample_mode == ANSWER and len(self.images.questions) < 2:
            raise ValueError(f"{self.path} needs two questions or more for a textb sample mode of {ANSWER}")

    def prepare(self, config: BertConfig, batch_size: int) -> None:
        super().prepare(config, batch_size)
        self._other_text = min(OTHER_TEXT, getattr(config, "num_contrast_classes", 2) - 1)

    def files(self) -> list[Path]:
        return [self.images.file.path]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Example:
        corpus, layout = self.images, self.setup.layout
        entry = text = corpus[index]
        if (dice := random.random()) >= POLLUTED_SHARE:
            names, label = corpus.names(entry), MATCHED
        elif dice < layout.texta_false_prob or not layout.use_tags:
            text, names, label = self._of_another_image(entry), corpus.names(entry), self._other_text
        else:
            names, label = self._other_tags(index, entry), OTHER_TAGS
        example = self.inputs.masked_pair(text.text, corpus.image(entry, names))
        return {**example, "next_sentence_label": torch.tensor(label)}

    def predict(self, pipeline: Pipeline, run: Run, batch_size: int | None) -> list[list[int]]:
        def count(batch: Example) -> list[list[int]]:
            labels, classes = batch["masked_lm_labels"], batch.pop("next_sentence_label")
            tokens, contrast = (
                check_finite(x, self.path) for x in pipeline.model(**batch, masked_only=True)[:2]
            )
            hits = tokens.argmax(dim=1) == labels[labels != IGNORED], contrast.argmax(dim=1) == classes
            return [[number for right in hits for number in (int(right.sum()), len(right))]]

        return run.map(count, self, self.collate, batch_size)

    def score(self, predictions: list[list[int]]) -> dict[str, float]:
        right_tokens, tokens, right_classes, classes = map(sum, zip(*predictions, strict=True))
        return {"token_accuracy": right_tokens / max(tokens, 1), "contrast_accuracy": right_classes / classes}

    def _other_tags(self, index: int, entry: Entry) -> list[str]:
        corpus, mode = self.images, self.setup.layout.textb_sample_mode
        if mode == ANSWER:
            while (row := corpus.questions[random.randrange(len(corpus.questions))]) == index:
                pass
            return corpus.names(corpus[row])
        other = self._of_another_image(entry)
        return [other.text] if mode == TEXT_OR_TAGS and random.random() < 0.5 else corpus.names(other)

    def _of_another_image(self, entry: Entry) -> Entry:
        for _ in range(_MOST_DRAWS):
            if (other := self.images[random.randrange(len(self))]).image != entry.image:
                return other
        raise ValueError(f"{self.path}: the corpus needs rows of more images than {entry.image}")


class Pretraining(Training):
    """With a second corpus, a step takes a batch of each, and weighs their losses."""

    extra: TaskFile | None = None

    def batches(self, run: Run) -> Iterator[object]:
        return zip(*(run.batches(x, self.collate) for x in (self.data, self.extra) if x), strict=True)

    def losses(self, batch: Sequence[Example]) -> Mapping[str, Tensor]:
        share, losses = self._extra_weight(), {}
        for prefix, weight, part in zip(_CORPORA, (1 - share, share), batch, strict=False):
            total, logits, *_, tokens = self.model(**part, masked_only=True)
            losses[f"{prefix}token_loss"] = (weight * tokens).expand(len(logits))  # it counts for each token
            losses[f"{prefix}contrast_loss"] = weight * (total - tokens)
        return losses

    def counts(self, batch: Sequence[Example]) -> Mapping[str, int]:
        parts = zip(_CORPORA, batch, strict=False)
        return {f"{prefix}token_loss": int((x["masked_lm_labels"] != IGNORED).sum()) for prefix, x in parts}

    def recipe(self) -> Recipe:
        recipe = {**super().recipe(), "--extra-loss-weight": self._extra_weight()}
        if self.extra is not None:
            recipe["--extra-textb-sample-mode"] = self.extra.setup.layout.textb_sample_mode
            extra = self.extra.recipe()
            recipe["a part of --extra-dataset-file"] = extra.pop("a part of the training data", None)
            recipe["--extra-dataset-file"] = fingerprint(extra)
        return recipe

    def _extra_weight(self) -> float:
        return 0.0 if self.extra is None else self.data.options.extra_loss_weight
