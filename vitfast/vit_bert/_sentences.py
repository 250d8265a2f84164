"""Labelled sentences and sentence pairs, in tables as GLUE ships them."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vitfast.io import NoHeaderError, Row, read_lines, read_table
from vitfast.vit_bert._distillation import plain_name

# The texts, then the label. Pairs come first, so that half of one is never taken for a single sentence.
_LAYOUTS = (
    ("sentence1", "sentence2", "gold_label"),  # MNLI
    ("sentence1", "sentence2", "score"),  # STS-B
    ("sentence1", "sentence2", "label"),  # RTE, WNLI
    ("#1 String", "#2 String", "Quality"),  # MRPC
    ("question1", "question2", "is_duplicate"),  # QQP
    ("question1", "question2", "label"),
    ("question", "sentence", "label"),  # QNLI
    ("premise", "hypothesis", "label"),
    ("sentence", "label"),  # SST-2
    ("text", "label"),
)
_COLA_ROW = re.compile(r"[^\t]*\t[01]\t[^\t]*\t[^\t]+")  # source, label, the author's mark, sentence
_COLA_HEADER = ("source", "label", "mark", "sentence")

REGRESSION = ["score"]  # the labels of a head with one output


class Sentences:
    """A table, held in memory as text and tokenised by the batch.

    Args:
        classes: those of a model, or `REGRESSION`. By default the table's labels, sorted; or `REGRESSION`
            if the column is named score, or its labels are numbers and not all whole.
        columns: the names of one or two texts and then the label, if they are not GLUE's.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokenizer: Any,
        max_length: int,
        classes: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        if columns is not None and not 2 <= len(set(columns)) == len(columns) <= 3:
            raise ValueError(f"columns must name one or two texts and then the label, not {list(columns)}")
        if not (rows := list(_read(path, columns))):
            raise ValueError(f"{path}: the table has no rows")
        *text_columns, label_column = rows[0].values
        if max_length <= 2 * len(text_columns):
            raise ValueError(f"max_length must be at least {2 * len(text_columns) + 1}, not {max_length}")
        self.tokenizer, self.max_length = tokenizer, max_length
        self.texts = [[row.values[name] for name in text_columns] for row in rows]

        labels = [_label(row.values[label_column], f"{path}, line {row.line}") for row in rows]
        if classes is None:
            classes = REGRESSION if label_column == "score" else _classes_among(labels, path)
        self.classes = list(classes)
        indices = {_label(name, "the model"): index for index, name in enumerate(self.classes)}
        self.labels: list[float] = []
        for row, label in zip(rows, labels, strict=True):
            if len(self.classes) == 1 and isinstance(label, float):
                self.labels.append(label)
            elif len(self.classes) > 1 and label in indices:
                self.labels.append(indices[label])
            else:
                wanted = "a number" if len(self.classes) == 1 else f"one of {', '.join(self.classes[:9])}"
                raise ValueError(
                    f"{path}, line {row.line}: label {row.values[label_column]!r} is not {wanted}"
                )

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[list[str], float]:
        return self.texts[index], self.labels[index]

    def collate(self, examples: list[tuple[list[str], float]]) -> dict[str, Tensor]:
        texts, labels = zip(*examples, strict=True)
        tokens = self.tokenizer(
            *map(list, zip(*texts, strict=True)),
            padding=True,
            truncation=True,
            max_length=self.max_length,
            split_special_tokens=True,
            return_token_type_ids=True,
            return_tensors="pt",
        )
        return {**tokens, "labels": torch.tensor(labels)}


def _read(path: str | os.PathLike[str], columns: Sequence[str] | None) -> Iterator[Row]:
    try:
        return read_table(path, *([columns] if columns else _LAYOUTS))
    except NoHeaderError as error:
        if not columns and _COLA_ROW.fullmatch(next(filter(str.strip, read_lines(path)), "")):
            return read_table(path, ("sentence", "label"), header=_COLA_HEADER)
        raise ValueError(f"{error}. Name other columns with --columns") from error


def _label(text: str, place: str) -> float | str:
    """A number if it is one, so that 1 and 1.0 are the same class."""
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(
            f"{place}: the comma in {text!r} may mark decimals or thousands; write a point or none"
        )
    number = text.replace(",", ".")
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", number) and math.isfinite(float(number)):
        return float(number)
    if plain_name(text) in ("", "nan", "n a", "#n a", "null"):
        raise ValueError(f"{place}: the label is missing")
    return plain_name(text)


def _classes_among(labels: Sequence[float | str], path: str | os.PathLike[str]) -> list[str]:
    numbers = sorted({label for label in labels if isinstance(label, float)})
    words = sorted({label for label in labels if isinstance(label, str)})
    if not all(number.is_integer() for number in numbers):
        return REGRESSION
    if len(numbers) + len(words) < 2:
        raise ValueError(f"{path}: every row has the same label")
    return [*(str(int(number)) for number in numbers), *words]
