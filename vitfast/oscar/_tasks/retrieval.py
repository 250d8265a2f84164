"""Retrieval: a match classifier trained on random negatives, then every image against every caption."""

import random
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from vitfast.oscar._data.captions import by_image, read_candidates, read_captions, read_keys
from vitfast.oscar._inputs import Example, Image
from vitfast.oscar._pipeline import Matcher, Pipeline
from vitfast.oscar._tasks.split import TaskFile, write_predictions
from vitfast.training import Recipe, Run

RECALL_AT = (1, 5, 10)


class Pairs(TaskFile[np.ndarray]):
    """A prediction is an image's log-odds for each of its candidates, which are all captions by default.

    Every image of the features is ranked, but not during training, whose own images they often hold.
    """

    def read(self) -> None:
        options, training = self.options, self.purpose == "train"
        self._all = captions = by_image(read_captions(self.path))
        listed = None if training or options.image_keys is None else read_keys(options.image_keys)
        self.images = self.open_images(tags := self.setup.layout.use_tags)
        self.keys = list(captions) if listed is None else listed
        captioned = [key for key in self.keys if key in captions]
        if len(captioned) < 1 + training:
            raise ValueError(f"{self.path}: too few images with captions, {len(captioned)}")
        if listed is None and not (training or options.held_out or options.candidates):
            self.keys = list(dict.fromkeys(chain(captioned, *(file.rows for file in self.images.features))))
        # (image key, index among its captions)
        counts = {key: min(len(captions[key]), options.captions_per_image) for key in captioned}
        self.captions = [(key, index) for key in captioned for index in range(counts[key])]
        self._candidates = (
            None if training or options.candidates is None else self._listed(options.candidates)
        )
        for key in self.keys:
            self.images.require(
                key, str(self.path if key in captions or not listed else options.image_keys), tags
            )
        if not training:
            room, texts = self.setup.layout.max_seq_length - 2, map(self._text, self.captions)
            self.warn_if_cut(
                sum(len(self.inputs.tokenizer.encode(x)) > room for x in texts), len(self.captions)
            )
        if listed is None and len(self.keys) > len(captioned):
            print(
                f"vitfast: ranking all {len(self.keys):,} images of the features, of which "
                f"{len(captioned):,} have captions; --image-keys chooses among them",
                file=sys.stderr,
            )

    def __len__(self) -> int:
        return len(self.captions if self.purpose == "train" else self.keys)

    def __getitem__(self, index: int) -> object:
        if self.purpose != "train":
            return self.keys[index], *self.images.read(self.keys[index])
        key, _ = caption = self.captions[index]
        while (other := random.choice(self.captions))[0] == key:
            pass
        image = self.images.read(key)
        wrong = (other, image) if random.random() < 0.5 else (caption, self.images.read(other[0]))
        pairs = enumerate([wrong, (caption, image)])
        return [
            {**self.inputs.match(self._text(c), x), "labels": torch.tensor(label)} for label, (c, x) in pairs
        ]

    def recipe(self) -> Recipe:
        return {**super().recipe(), "--captions-per-image": self.options.captions_per_image}

    def collate(self, examples: list[list[Example]]) -> Example:
        return default_collate([example for pair in examples for example in pair])

    def predict(self, pipeline: Pipeline, run: Run, batch_size: int | None) -> list[np.ndarray]:
        size = batch_size or run.pass_size()

        def matcher(captions: list[tuple[str, int]]) -> Matcher:
            return Matcher(pipeline, [self._text(caption) for caption in captions], size)

        shared = matcher(self.captions) if self._candidates is None else None

        def score(batch: list[Any]) -> list[np.ndarray]:
            return [(shared or matcher(self._ranked_by(key)))(Image(*image)).numpy() for key, *image in batch]

        return run.map(score, self, list, batch_size=1)

    def score(self, predictions: list[np.ndarray]) -> dict[str, float]:
        owners = np.array([key for key, _ in self.captions])
        ranks: dict[str, list[int]] = {"image_to_text": []}
        for key, odds in zip(self.keys, predictions, strict=True):
            listed = owners if self._candidates is None else np.array([k for k, _ in self._ranked_by(key)])
            if key in self._all:
                ranks["image_to_text"].append(_rank(odds, listed == key))
        if self._candidates is None:
            keys, columns = np.array(self.keys), np.stack(predictions, axis=1)
            ranks["text_to_image"] = [
                _rank(odds, keys == key) for key, odds in zip(owners, columns, strict=True)
            ]
        return {f"{way}_R@{k}": float(np.mean(np.array(ranks[way]) < k)) for way in ranks for k in RECALL_AT}

    def write(self, predictions: list[np.ndarray], path: Path) -> None:
        texts = [self._named(caption) for caption in self.captions]
        results: dict[str, Any] = {"format": "vitfast-retrieval", "version": 1, "image_to_text": []}
        for key, odds in zip(self.keys, predictions, strict=True):
            listed = texts if self._candidates is None else [self._named(c) for c in self._ranked_by(key)]
            results["image_to_text"].append({"image_id": key, "best": _best(odds, listed)})
        if self._candidates is None:
            images: list[dict[str, object]] = [{"image_id": key} for key in self.keys]
            pairs = zip(texts, np.stack(predictions, axis=1), strict=True)
            results["text_to_image"] = [{**text, "best": _best(odds, images)} for text, odds in pairs]
        write_predictions(path, results)

    def _listed(self, path: Path) -> dict[str, list[tuple[str, int]]]:
        candidates = read_candidates(path)
        for key in self.keys:
            if not candidates.get(key):
                raise ValueError(f"{path} has no candidates for image {key!r}")
            for other, index in candidates[key]:
                if not 0 <= index < len(self._all.get(other, ())):
                    raise ValueError(f"{path}, image {key}: {self.path} has no caption {index} of {other!r}")
        return candidates

    def _ranked_by(self, key: str) -> list[tuple[str, int]]:
        return self.captions if self._candidates is None else self._candidates[key]

    def _text(self, caption: tuple[str, int]) -> str:
        return self._all[caption[0]][caption[1]]

    def _named(self, caption: tuple[str, int]) -> dict[str, object]:
        return {"image_id": caption[0], "caption_index": caption[1], "caption": self._text(caption)}


def _rank(odds: np.ndarray, right: np.ndarray) -> int:
    """How many wrong ones are not below the best right one. So a tie, or a NaN, counts against the model."""
    return int((~(odds[~right] < odds[right].max())).sum()) if right.any() else max(RECALL_AT)


def _best(odds: np.ndarray, entries: list[dict[str, object]]) -> list[dict[str, object]]:
    values, indices = torch.from_numpy(odds).topk(min(len(odds), max(RECALL_AT)))
    pairs = zip(indices.tolist(), values.sigmoid().tolist(), strict=True)
    return [{**entries[index], "score": score} for index, score in pairs]
