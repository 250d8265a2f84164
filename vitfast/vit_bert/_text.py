"""Plain text for masked-token prediction, read from the disk a passage at a time.

Every example is full and has as many masked tokens as any other. So there is no padding, and a batch's mean
loss is the mean of its parts' means, however ranks and accumulation split it.
"""

import bisect
import codecs
import itertools
import mmap
import os
import random
import re
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from vitfast.io import check_finite, files_in
from vitfast.labelling import Labeller
from vitfast.training import Batch, Recipe, Run, Split, files_recipe
from vitfast.vit_bert._distillation import UNLABELLED
from vitfast.vit_bert._model import MASKED_TOKENS

NEXT_SENTENCE = "next_sentence"

_WORD = rb"\S{1,100}[\x80-\xbf]{0,3}"  # text with no spaces is cut too, between characters
_SHORTEST_EXAMPLE = 8
_MOST_EMPTY = 1000  # passages in a row


class Passages:
    """Text files, cut into runs of `words` words. One pass checks them and keeps 8 bytes a passage."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]], words: int) -> None:
        self.files = [file for path in paths for file in _text_files(Path(path))]
        self.edges = [_edges(file, words) for file in self.files]
        self.firsts = list(itertools.accumulate((len(edges) - 1 for edges in self.edges), initial=0))
        if not len(self):
            raise ValueError(f"{', '.join(map(str, paths))}: there is no text")

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, index: int) -> str:
        number = bisect.bisect_right(self.firsts, index) - 1
        index -= self.firsts[number]
        start, end = self.edges[number][index : index + 2]
        with self.files[number].open("rb") as file:
            file.seek(start)
            return file.read(end - start).decode()


class MaskedText(Split[Labeller, list[float]]):
    """BERT's examples, of `length` tokens. Each begins in its own passage, and reads on until it is full."""

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        tokenizer: PreTrainedTokenizerBase,
        length: int,
        mask_rate: float = 0.15,
        next_sentence: bool = False,
    ) -> None:
        if length < _SHORTEST_EXAMPLE:
            raise ValueError(f"max_length must be at least {_SHORTEST_EXAMPLE}, not {length}")
        if not 0 < mask_rate <= 1:
            raise ValueError(f"mask_rate must be above 0 and at most 1, not {mask_rate}")
        self.tokenizer, self.next_sentence = tokenizer, next_sentence
        self.room = length - (3 if next_sentence else 2)
        self.masked = max(1, round(mask_rate * self.room))
        self.passages = Passages(paths, words=self.room * 3 // 4)  # English has about 4 tokens in 3 words
        self.sentence_ends = set(tokenizer.convert_tokens_to_ids(list(".!?。"))) - {tokenizer.unk_token_id}

    def recipe(self) -> Recipe:
        return files_recipe("the text", self.passages.files)

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, index: int) -> Batch:
        first, extra = self._tokens(index, self.room), {}
        segments = [first]
        if self.next_sentence:
            cut = random.choice(self._sentence_starts(first) or range(1, self.room))
            first, second = first[:cut], first[cut:]
            if is_random := random.random() < 0.5:
                other = self._tokens(random.randrange(len(self)), self.room + len(second))
                start = next(iter(self._sentence_starts(other[: self.room])), 0)
                second = other[start : start + len(second)]
            segments, extra = [first, second], {"next_sentence_label": torch.tensor(int(is_random))}

        ids, types = [self.tokenizer.cls_token_id], [0]
        maskable: list[int] = []
        for kind, segment in enumerate(segments):
            maskable += range(len(ids), len(ids) + len(segment))
            ids += [*segment, self.tokenizer.sep_token_id]
            types += [kind] * (len(segment) + 1)
        labels, mask, vocabulary = [UNLABELLED] * len(ids), self.tokenizer.mask_token_id, len(self.tokenizer)
        for position in random.sample(maskable, self.masked):
            labels[position], draw = ids[position], random.random()
            if draw < 0.9:
                ids[position] = mask if draw < 0.8 else random.randrange(vocabulary)
        example = {"input_ids": ids, "token_type_ids": types, "labels": labels}
        return {name: torch.tensor(values) for name, values in example.items()} | extra

    def predict(self, labeller: Labeller, run: Run, batch_size: int | None) -> list[list[float]]:
        """For each batch, its size and then the means that `score` names."""
        model = labeller.model

        def of_batch(batch: Batch) -> list[list[float]]:
            output, labels = model(**text_inputs(batch), head=MASKED_TOKENS, head_only=True), batch["labels"]
            hits = [output.logits.argmax(dim=1) == labels[labels != UNLABELLED]]
            if self.next_sentence:
                logits = check_finite(model.heads[NEXT_SENTENCE](output.class_token), NEXT_SENTENCE)
                hits.append(logits.argmax(dim=1) == batch["next_sentence_label"])
            return [[len(labels), float(output.loss), *(float(x.float().mean()) for x in hits)]]

        table = run.map(of_batch, self, self.collate, batch_size)
        check_finite(torch.tensor(table), "the held-out text")
        return table

    def score(self, predictions: list[list[float]]) -> dict[str, float]:
        table = np.array(predictions)
        means = np.average(table[:, 1:], axis=0, weights=table[:, 0]).tolist()
        return dict(zip(("loss", "accuracy", "next_sentence_accuracy"), means, strict=False))

    def _tokens(self, index: int, count: int) -> list[int]:
        """From a random place if the passage has more than `count`, so that no part of it is never seen."""
        tokens = self._encode(index)
        start = random.randint(0, max(len(tokens) - count, 0))
        for more in range(1, count + _MOST_EMPTY):
            if len(tokens) >= count:
                return tokens[start : start + count]
            tokens += self._encode((index + more) % len(self))
        raise ValueError(f"the tokenizer finds no tokens in text such as {self.passages[index][:40]!r}")

    def _encode(self, index: int) -> list[int]:
        text = self.passages[index]
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def _sentence_starts(self, tokens: list[int]) -> list[int]:
        return [place for place, token in enumerate(tokens[:-1], 1) if token in self.sentence_ends]


def text_inputs(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name != "next_sentence_label"}


def _text_files(path: Path) -> list[Path]:
    return list(map(Path, files_in(path, {".txt"}))) if path.is_dir() else [path]


def _edges(path: Path, words: int) -> array:
    """The offset at which each passage begins, and that at which the last one ends."""
    with path.open("rb") as file:
        edges = array("q", [len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0])
        if not os.fstat(file.fileno()).st_size:
            return edges
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            passage = re.compile(rb"(?:\s*+%b){1,%d}+" % (_WORD, words))
            while match := passage.match(text, edges[-1]):
                try:
                    match[0].decode()
                except UnicodeDecodeError as error:
                    place = match.start() + error.start
                    raise ValueError(f"{path}: not UTF-8 text at byte {place:,}; save it as UTF-8") from error
                edges.append(match.end())
    return edges
