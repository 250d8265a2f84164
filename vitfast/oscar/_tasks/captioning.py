"""COCO captions and NoCaps: masked-token training, self-critical training, and decoding."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.io import check_finite, write_tsv
from vitfast.oscar._data.captions import (
    CaptionFiles,
    by_image,
    read_captions,
    read_image_info,
    read_word_table,
)
from vitfast.oscar._data.images import Labels
from vitfast.oscar._decoding.machine import MachineBuilder, choose_constraints
from vitfast.oscar._inputs import Example
from vitfast.oscar._losses import TokenDivergence
from vitfast.oscar._pipeline import Pipeline
from vitfast.oscar._recipes import SELF_CRITICAL
from vitfast.oscar._tasks.caption_scores import CiderD, caption_scores, check_scorers
from vitfast.oscar._tasks.split import TaskFile, Training, write_predictions
from vitfast.training import HeldOut, Recipe, Run, Sample, fingerprint

_SHOWN_CAPTIONS = 8
_CIDER_WORDS = "coco-train-words.p"
_ON_HOST = "attention_mask", "masked_pos", "masked_ids"  # counted there, so that a pass never waits for a GPU


class Captions(TaskFile[tuple[str, float]]):
    """An example is a caption in masked-token training, and an image otherwise."""

    def read(self) -> None:
        self._files = files = CaptionFiles(self.path)
        self.images = files.images(self.setup.layout.use_tags)
        self.keys, self._pairs = list(self.images.features[0].rows), None
        if self.purpose == "train":
            pairs = read_captions(path := files.require("caption"))
            if self.options.scst:
                self.references = by_image(pairs)
                self.keys = list(self.references)
            else:
                self.keys, self._pairs = list(dict.fromkeys(key for key, _ in pairs)), pairs
            for key in self.keys:
                self.images.require(key, str(path), tags=False)
            return
        if self.purpose == "evaluate":
            check_scorers()
            self.references = files.references()
            self.keys = [key for key in self.keys if key in self.references]
            if self.keys and (absent := len(self.references) - len(self.keys)):
                warnings.warn(
                    f"{self.path}: {absent:,} images have captions but no features, and are not scored",
                    stacklevel=1,
                )
        if not self.keys:
            raise ValueError(
                f"{self.path} has no images{' with captions' if self.purpose == 'evaluate' else ''}"
            )
        if self.purpose == "predict":
            self._ids = self._server_ids()
        if self.options.constrained:
            self._boxes = Labels(files.find("cbs_box") or files.require("label"))
            paths = files.find("cbs_constraint"), files.find("cbs_tokenforms")
            self._tables = [None if path is None else read_word_table(path) for path in paths]

    def files(self) -> list[Path]:
        return [self._files.require("caption")]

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

    def predict(self, pipeline: Pipeline, run: Run, batch_size: int | None) -> list[tuple[str, float]]:
        def decode(batch: Example) -> list[tuple[str, float]]:
            indices = batch.pop("index")
            if self.options.constrained:
                boxes = (self._boxes.read(self.keys[index]) for index in indices.tolist())
                build = MachineBuilder(pipeline.tokenizer, pipeline.model.config.vocab_size, *self._tables)
                batch |= build([choose_constraints(zip(*found, strict=True)) for found in boxes])
            texts, scores = pipeline.generate(batch, **self.options.decoding)
            return list(zip(texts, check_finite(scores, self.path).exp().tolist(), strict=True))

        return run.map(decode, self, self.collate, batch_size)

    def score(self, predictions: list[tuple[str, float]]) -> dict[str, float]:
        captions = {key: text for key, (text, _) in zip(self.keys, predictions, strict=True)}
        return caption_scores(captions, self.references, self.options.metrics)

    def write(self, predictions: list[tuple[str, float]], path: Path) -> None:
        if path.suffix.lower() == ".tsv":
            rows = zip(self.keys, predictions, strict=True)
            write_tsv(path, ((key, json.dumps([{"caption": text, "conf": c}])) for key, (text, c) in rows))
            return
        if self.setup.task == "nocaps" and isinstance(self._ids[0], str):
            warnings.warn(
                "NoCaps' server takes the ids of its image-info file: give --image-info", stacklevel=2
            )
        pairs = zip(self._ids, predictions, strict=True)
        write_predictions(path, [{"image_id": name, "caption": text} for name, (text, _) in pairs])

    def _server_ids(self) -> Sequence[int | str]:
        """The servers take integers, but keys stay text where two of them, as 7 and 007, would become one."""
        usual = self.path.with_name(f"nocaps_{self.path.stem}_image_info.json")
        if path := self.options.image_info or (self.setup.task == "nocaps" and usual.exists() and usual):
            known = read_image_info(path)
            if absent := [key for key in self.keys if key not in known]:
                raise ValueError(f"{path} has no image whose open_images_id is {absent[0]!r}")
            if len({known[key] for key in self.keys}) < len(self.keys):
                raise ValueError(f"{path} gives one id to several images")
            return [known[key] for key in self.keys]
        numbers = [int(key) for key in self.keys if key.isdecimal()]
        return numbers if len(set(numbers)) == len(self.keys) else self.keys


class _CaptionTraining(Training):
    def samples(self, run: Run) -> Mapping[str, Sample]:
        data = cast(Captions, self.held_out[0].split if self.held_out else self.data)
        keys = data.keys[:_SHOWN_CAPTIONS]
        captions = self.predictor.caption([data.images.read(key) for key in keys], num_beams=1)
        return {
            "captions": "\n".join(f"{key}: {text}" for key, (text, _) in zip(keys, captions, strict=True))
        }


class Captioning(_CaptionTraining):
    """After `drop_worst_after` steps, the worst tokens of each whole step are left out."""

    def __init__(
        self, pipeline: Pipeline, data: Captions, held_out: Sequence[HeldOut], options: Recipe
    ) -> None:
        super().__init__(pipeline, data, held_out, options)
        self._drop_ratio = self.model.loss.drop_worst_ratio
        self._drop_after = self.model.loss.drop_worst_after
        self.model.loss = TokenDivergence(self.model.config)

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        batch = super().collate(examples)
        return batch | {name: batch[name].numpy() for name in _ON_HOST}  # the loop moves only tensors

    def losses(self, batch: Example) -> Mapping[str, Tensor]:
        return super().losses(batch | {name: torch.from_numpy(batch[name]) for name in _ON_HOST})

    def counts(self, batch: Example) -> Mapping[str, int]:
        return {"loss": int(batch["masked_pos"].sum())}

    def weights(
        self, first: Mapping[str, Tensor], later: Sequence[Example], run: Run
    ) -> list[dict[str, Tensor]]:
        if not self._drop_ratio or run.step < self._drop_after:
            return super().weights(first, later, run)
        with run.preview():
            passes = [first["loss"], *(self.losses(batch)["loss"] for batch in later)]
        # Each rank fills its row of a table, so that averaging gathers them with no wait for the device.
        own = torch.cat(passes).float()
        table = own.new_zeros(
            run.ranks, self.predictor.setup.layout.max_seq_a_length * run.settings.batch_size // run.ranks
        )
        table[run.rank] = F.pad(own, (0, table.shape[1] - len(own)), value=math.inf)
        run.average_([table])
        kept = ((table != math.inf).sum().double() * (1 - self._drop_ratio)).floor().clamp(min=1).float()
        places = table.flatten().argsort(stable=True).argsort().view_as(table)[run.rank, : len(own)]
        weights = (places < kept) * (run.ranks / kept)
        return [{"loss": part} for part in weights.split([len(terms) for terms in passes])]


class SelfCritical(_CaptionTraining):
    """Rennie et al., 2017: raise the samples that score above a baseline, and lower the others."""

    def __init__(
        self, pipeline: Pipeline, data: Captions, held_out: Sequence[HeldOut], options: Recipe
    ) -> None:
        super().__init__(pipeline, data, held_out, options)
        self._constant_rate = SELF_CRITICAL[pipeline.setup.task].constant_rate
        self._choices, self._rewards = data.options, list[float]()
        if self._choices.baseline == "sample" and self._choices.samples < 2:
            raise ValueError("the sample baseline needs at least 2 samples")
        words = self._choices.cider_words or data.path.with_name(_CIDER_WORDS)
        given = self._choices.cider_words or words.exists()
        self._words = fingerprint(words if given else None)
        self._cider = CiderD.load(words) if given else CiderD.of(list(data.references.values()))

    def losses(self, batch: Example) -> Mapping[str, Tensor]:
        count, indices = self._choices.samples, batch.pop("index").tolist()
        samples, log_probs = self.predictor.generate(batch, do_sample=True, num_return_sequences=count)
        groups = [samples[start : start + count] for start in range(0, len(samples), count)]
        if greedy := self._choices.baseline == "greedy":
            self.model.eval()
            with torch.no_grad():
                groups = [
                    [*group, x] for group, x in zip(groups, self.predictor.generate(batch)[0], strict=True)
                ]
            self.model.train()
        references = (self.data.references[self.data.keys[index]] for index in indices)
        scores = torch.tensor([self._cider(*image) for image in zip(groups, references, strict=True)])
        rewards = scores[:, :count]
        baseline = scores[:, count:] if greedy else (rewards.sum(dim=1, keepdim=True) - rewards) / (count - 1)
        self._rewards.append(rewards.mean().item())
        return {"loss": -((rewards - baseline).flatten().to(log_probs.device) * log_probs).mean()}

    def step(self, batches: Sequence[Example], run: Run) -> Mapping[str, Tensor | float]:
        self._rewards.clear()
        return {**super().step(batches, run), "reward": fmean(self._rewards)}

    def schedule(self, run: Run) -> float:
        return 1.0 if self._constant_rate and run.step >= run.warmup_steps else super().schedule(run)

    def recipe(self) -> Recipe:
        own = {"samples": self._choices.samples, "baseline": self._choices.baseline}
        return {**super().recipe(), **own, "--cider-words": self._words}

    def state_dict(self) -> dict[str, Any]:
        return {"constant_rate": self._constant_rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._constant_rate = state["constant_rate"]  # a run keeps the schedule that it began with
