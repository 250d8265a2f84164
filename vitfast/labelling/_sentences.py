"""Labelled sentences and sentence pairs, in tables as GLUE ships them."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vitfast.io import NoHeaderError, Row, read_lines, read_table
from vitfast.labelling._labels import LabelColumn
from vitfast.training import fingerprint

# The texts, then the label. Pairs come first, so that half of one is never taken for a single sentence.
_LAYOUTS = (
    ("sentence1", "sentence2", "gold_label"),  # MNLI
    ("sentence1", "sentence2", "label"),  # RTE, WNLI
    ("sentence1", "sentence2", "score"),  # STS-B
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


class Sentences:
    """A table, held in memory as text and tokenised by the batch.

    Args:
        classes: those of a model, or `REGRESSION`. By default the table's own: see `LabelColumn`.
        columns: the names of one or two texts and then the label, if they are not GLUE's.
        usual: columns that are tried before GLUE's.
        labelled: if not, the table needs only its texts.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokenizer: Any,
        max_length: int,
        classes: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        *,
        usual: Sequence[str] = (),
        labelled: bool = True,
    ) -> None:
        if columns and not labelled:
            columns = columns[: len(usual) - 1 if usual else 2]  # those of training may be given again
        if columns is not None and not 1 + labelled <= len(set(columns)) == len(columns) <= 2 + labelled:
            raise ValueError(f"columns must name one or two texts and then the label, not {list(columns)}")
        if not (rows := list(_read(path, columns, usual, labelled))):
            raise ValueError(f"{path}: the table has no rows")
        self.columns = list(rows[0].values)
        text_columns = self.columns[:-1] if labelled else self.columns
        if max_length <= 2 * len(text_columns):
            raise ValueError(f"max_length must be at least {2 * len(text_columns) + 1}, not {max_length}")
        for name in text_columns:
            if not any(row.values[name] for row in rows):
                raise ValueError(f"{path}: the column {name} is empty")
        self.tokenizer, self.max_length = tokenizer, max_length
        self.texts = [[row.values[name] for name in text_columns] for row in rows]
        self.labels: list[float] = [0] * len(rows)
        if labelled:
            column = LabelColumn(path, self.columns[-1], rows, classes)
            self.classes, self.labels, self.spellings = column.classes, column.targets, column.spellings

    def fingerprint(self) -> str:
        return fingerprint(iter(self.texts), self.labels)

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


def _read(
    path: str | os.PathLike[str], columns: Sequence[str] | None, usual: Sequence[str], labelled: bool
) -> Iterator[Row]:
    known = dict.fromkeys(
        tuple(layout if labelled else layout[:-1]) for layout in (usual, *_LAYOUTS) if layout
    )
    try:
        return read_table(path, *([columns] if columns else known))
    except NoHeaderError as error:
        if not columns and _COLA_ROW.fullmatch(next(filter(str.strip, read_lines(path)), "")):
            return read_table(path, ("sentence", "label")[: 1 + labelled], header=_COLA_HEADER)
        raise ValueError(f"{error}. Name other columns with --columns") from error
