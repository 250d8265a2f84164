"""Labelled sentences and sentence pairs, in tables as GLUE ships them."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import BatchEncoding, PreTrainedTokenizerBase

from vitfast.io import NoHeaderError, Row, read_lines, read_table
from vitfast.labelling._examples import Examples
from vitfast.labelling._labeller import TEXT_HEAD
from vitfast.labelling._labels import LabelColumn
from vitfast.training import Batch, fingerprint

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
_LABELS = {layout[-1].casefold() for layout in _LAYOUTS}
_COLA_ROW = re.compile(r"[^\t]*\t[01]\t[^\t]*\t[^\t]+")  # source, label, the author's mark, sentence
_COLA_HEADER = ("source", "label", "mark", "sentence")
_COUNTED_AT_ONCE = 256


@dataclass(frozen=True)
class Tokens:
    """How texts become a model's input."""

    tokenizer: PreTrainedTokenizerBase
    max_length: int
    has_segments: bool = True

    def __call__(self, texts: Sequence[Sequence[str]]) -> Batch:
        """Each of `texts` is one text, or a pair."""
        has_mask = "attention_mask" in self.tokenizer.model_input_names
        options = {"padding": "longest" if has_mask else "max_length", "return_tensors": "pt"}  # as SigLIP
        return dict(self._encode(texts, self.max_length, return_token_type_ids=self.has_segments, **options))

    def warn_if_cut(self, texts: Sequence[Sequence[str]], source: object) -> None:
        parts = (texts[start : start + _COUNTED_AT_ONCE] for start in range(0, len(texts), _COUNTED_AT_ONCE))
        rows = (ids for part in parts for ids in self._encode(part, self.max_length + 1)["input_ids"])
        if cut := sum(len(ids) > self.max_length for ids in rows):
            warnings.warn(
                f"{source}: {cut:,} of {len(texts):,} rows are cut to {self.max_length} tokens", stacklevel=1
            )

    def _encode(self, texts: Sequence[Sequence[str]], length: int, **options: object) -> BatchEncoding:
        columns = map(list, zip(*texts, strict=True))
        return self.tokenizer(
            *columns, truncation=True, max_length=length, split_special_tokens=True, **options
        )


class Sentences(Examples):
    """A table, held in memory as text and tokenised by the batch.

    Args:
        classes: those of a model, or `REGRESSION`. By default the table's own: see `LabelColumn`.
        columns: the names of one or two texts and then the label, if they are not GLUE's.
        usual: the columns that the model was trained on. They are tried first, and others must be as many.
        labelled: if not, the table needs only its texts.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokens: Tokens,
        classes: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        *,
        head: str = TEXT_HEAD,
        usual: Sequence[str] = (),
        labelled: bool = True,
    ) -> None:
        self.head = head
        if columns and not labelled:
            columns = _without_label(columns, usual)
        if columns is not None and not 1 + labelled <= len(set(columns)) == len(columns) <= 2 + labelled:
            raise ValueError(f"columns must name one or two texts and then the label, not {list(columns)}")
        self.path, self.tokens, self.rows = path, tokens, list(_read(path, columns, usual, labelled))
        if not self.rows:
            raise ValueError(f"{path}: the table has no rows")
        self.columns = list(self.rows[0].values)
        text_columns = self.columns[:-1] if labelled else self.columns
        if usual and len(text_columns) != len(usual) - 1:
            raise ValueError(
                f"{path}: the model was trained on {_kind(usual[:-1])}, but this table gives "
                f"{_kind(text_columns)}. Name the columns with --columns"
            )
        if tokens.max_length < (least := 2 * len(text_columns) + 1):
            raise ValueError(f"max_length must be at least {least}, not {tokens.max_length}")
        for name in text_columns:
            if not any(row.values[name] for row in self.rows):
                raise ValueError(f"{path}: the column {name} is empty")
        self.kind = _kind(text_columns)
        self.texts = [[row.values[name] for name in text_columns] for row in self.rows]
        self.labels = None
        if labelled:
            column = LabelColumn(path, self.columns[-1], self.rows, classes)
            self.classes, self.labels, self.spellings = column.classes, column.targets, column.spellings
        for row in self.rows:
            row.values.clear()  # only its place and its key are still needed
        tokens.warn_if_cut(self.texts, path)

    def fingerprint(self) -> str:
        return fingerprint(iter(self.texts), self.labels)

    def place(self, index: int) -> str:
        return f"{self.path}, {self.rows[index].place}"

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> int:
        return index

    def collate(self, examples: list[int]) -> Batch:
        batch = self.tokens([self.texts[index] for index in examples])
        if self.labels is not None:
            batch["labels"] = torch.tensor([self.labels[index] for index in examples])
        return batch


def _without_label(columns: Sequence[str], usual: Sequence[str]) -> Sequence[str]:
    """The columns of training may be given again for a table with no labels."""
    if usual:
        return columns[: len(usual) - 1]
    has_label = len(columns) > 1 and columns[-1].casefold() in _LABELS
    return columns[:-1] if has_label else columns[:2]


def _kind(columns: Sequence[str]) -> str:
    return f"{'pairs' if columns[1:] else 'single texts'} ({', '.join(columns)})"


def _read(
    path: str | os.PathLike[str], columns: Sequence[str] | None, usual: Sequence[str], labelled: bool
) -> Iterator[Row]:
    known = dict.fromkeys(
        tuple(layout if labelled else layout[:-1]) for layout in (usual, *_LAYOUTS) if layout
    )
    try:
        return read_table(path, *([columns] if columns else known), key="" if labelled else "index")
    except NoHeaderError as error:
        if not columns and _COLA_ROW.fullmatch(next(filter(str.strip, read_lines(path)), "")):
            return read_table(path, ("sentence", "label")[: 1 + labelled], header=_COLA_HEADER)
        raise ValueError(f"{error}. Name other columns with --columns") from error
