"""COCO captions and NoCaps: masked-token training, self-critical training, and decoding."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from vitfast.io._tsv import write_tsv
from vitfast.oscar._data.captions import CaptionFiles, by_image, read_captions, read_word_table
from vitfast.oscar._data.images import Labels
from vitfast.oscar._decoding.machine import MachineBuilder, choose_constraints
from vitfast.oscar._inputs import Example
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._tasks.caption_scores import CiderD, caption_scores, check_scorers
from vitfast.oscar._tasks.split import Split, Training, write_predictions
from vitfast.training import Run

_CIDER_WORDS = "coco-train-words.p"
_ON_HOST = "attention_mask", "masked_pos", "masked_ids"  # counted there, so that a pass never waits for a GPU


class Captions(Split):
    """An example is a caption in masked-token training, and an image otherwise."""

    def read(self) -> None:
        self._files = files = CaptionFiles(self.path)
        self.images = files.images(self.setup.layout.use_tags)
        self.keys, self._pairs = list(self.images.features[0].rows), None
        if self.purpose == "train":
            pairs = read_captions(path := files.require("caption"))
            self.references = by_image(pairs)
            self.keys, self._pairs = list(self.references), None if self.options.scst else pairs
            for key in self.keys:
                self.images.require(key, str(path), tags=False)
            return
        if self.purpose == "evaluate":
            check_scorers()
            self.references = files.references()
            self.keys = [key for key in self.keys if key in self.references]
        if not self.keys:
            raise ValueError(
                f"{self.path} has no images{' with captions' if self.purpose == 'evaluate' else ''}"
            )
        if self.options.constrained:
            self._boxes = Labels(files.find("cbs_box") or files.require("label"))
            paths = files.find("cbs_constraint"), files.find("cbs_tokenforms")
            self._tables = [None if path is None else read_word_table(path) for path in paths]

    def __len__(self) -> int:
        return len(self._pairs or self.keys)

    def __getitem__(self, index: int) -> Example:
        if self._pairs:
            key, caption = self._pairs[index]
            return self.inputs.masked_caption(caption, self.images.read(key))
        return {
            **self.inputs.caption_prompt(self.images.read(self.keys[index])),
            "index": torch.tensor(index),
        }

    def predict(self, pipeline: Pipeline, run: Run, batch_size: int) -> list[Any]:
        def decode(batch: Example) -> list[tuple[str, float]]:
            indices = batch.pop("index")
            if self.options.constrained:
                boxes = (self._boxes.read(self.keys[index]) for index in indices.tolist())
                build = MachineBuilder(pipeline.tokenizer, pipeline.model.config.vocab_size, *self._tables)
                batch |= build([choose_constraints(zip(*found, strict=True)) for found in boxes])
            texts, scores = pipeline.generate(batch, **self.options.decoding)
            return list(zip(texts, scores.exp().tolist(), strict=True))

        return run.map(decode, self, self.collate, batch_size)

    def score(self, predictions: list[Any]) -> dict[str, float]:
        captions = {key: text for key, (text, _) in zip(self.keys, predictions, strict=True)}
        return caption_scores(captions, self.references, self.options.metrics)

    def write(self, predictions: list[Any], path: Path) -> None:
        rows = list(zip(self.keys, predictions, strict=True))
        if path.suffix.lower() == ".tsv":
            write_tsv(path, ((key, json.dumps([{"caption": text, "conf": c}])) for key, (text, c) in rows))
        else:  # the servers take integer ids
            numbered = all(key.isdecimal() for key in self.keys)
            write_predictions(
                path, [{"image_id": int(k) if numbered else k, "caption": x} for k, (x, _) in rows]
            )


class Captioning(Training):
    """The loss counts its calls to know when to drop its worst rows, so a checkpoint keeps the count."""

    def collate(self, examples: list[Any]) -> Any:
        batch = super().collate(examples)
        return batch | {name: batch[name].numpy() for name in _ON_HOST}  # the loop moves only tensors

    def losses(self, batch: Example) -> Mapping[str, Tensor]:
        return super().losses(batch | {name: torch.from_numpy(batch[name]) for name in _ON_HOST})

    def state_dict(self) -> dict[str, Any]:
        return {"loss_calls": self.model.loss.iter}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.loss.iter = state["loss_calls"]


class SelfCritical(Training):
    """Rennie et al., 2017: raise the samples that score above a baseline, and lower the others."""

    def __init__(self, pipeline: Pipeline, data: Captions, evaluate: Any) -> None:
        super().__init__(pipeline, data, evaluate)
        self._options, self._rewards = data.options, list[float]()
        if self._options.baseline == "sample" and self._options.samples < 2:
            raise ValueError("the sample baseline needs at least 2 samples")
        words = self._options.cider_words or data.path.with_name(_CIDER_WORDS)
        given = self._options.cider_words or words.exists()
        self._cider = CiderD.load(words) if given else CiderD.of(list(data.references.values()))

    def losses(self, batch: Example) -> Mapping[str, Tensor]:
        count, indices = self._options.samples, batch.pop("index").tolist()
        samples, log_probs = self.pipeline.generate(batch, do_sample=True, num_return_sequences=count)
        groups = [samples[start : start + count] for start in range(0, len(samples), count)]
        if greedy := self._options.baseline == "greedy":
            self.model.eval()
            with torch.no_grad():
                groups = [
                    [*group, x] for group, x in zip(groups, self.pipeline.generate(batch)[0], strict=True)
                ]
            self.model.train()
        references = (self.data.references[self.data.keys[index]] for index in indices)
        scores = torch.tensor([self._cider(*image) for image in zip(groups, references, strict=True)])
        rewards = scores[:, :count]
        baseline = scores[:, count:] if greedy else (rewards.sum(dim=1, keepdim=True) - rewards) / (count - 1)
        self._rewards.append(rewards.mean().item())
        return {"loss": -((rewards - baseline).flatten().to(log_probs.device) * log_probs).mean()}

    def step(self, batches: Sequence[Any], run: Run) -> Mapping[str, Tensor | float]:
        self._rewards.clear()
        return {**super().step(batches, run), "reward": fmean(self._rewards)}

    def recipe(self) -> dict[str, Any]:
        return {**super().recipe(), "samples": self._options.samples, "baseline": self._options.baseline}
