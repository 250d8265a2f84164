"""A table's column of labels, as classes or as scores. What could be read two ways is refused."""

import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

from vitfast.io import CLASSES, Row
from vitfast.labelling._names import plain_name

REGRESSION = ["score"]  # the labels of a head with one output

_MISSING = {"", "?", "-", "--", "nan", "na", "<na>", "n a", "#n a", "null", "unlabeled", "unlabelled"}
_TOTALS = {"", "total", "totals", "grand total", "sum", "average", "mean"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_STRAY = 0.05  # of the rows: fewer than this, of another kind than the rest, are taken for a mistake
_OR_NAME_THEM = "Correct or remove such rows, or list the classes with --classes"

Label = float | str


class LabelColumn:
    """With no `classes`, they are the labels, sorted; or `REGRESSION`, if the column is named score or its
    labels are numbers and not all whole. `targets` are then scores, and otherwise the classes' indices.
    """

    def __init__(
        self, path: str | os.PathLike[str], name: str, rows: Sequence[Row], classes: Sequence[str] | None
    ) -> None:
        self._path, self._lines = path, [row.line for row in rows]
        self._texts = [row.values[name] for row in rows]
        classes = REGRESSION if classes is None and name == "score" else classes
        known = {parse(label): index for index, label in enumerate(classes or ())}
        self._labels = [parse(text) for text in self._texts]
        for row, (text, label) in enumerate(zip(self._texts, self._labels, strict=True)):
            if label in _MISSING and label not in known:
                raise ValueError(f"{path}, line {self._lines[row]}: the label is missing")
            if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
                raise ValueError(
                    f"{path}, line {self._lines[row]}: the comma in {text!r} may mark decimals or thousands; "
                    "write a point or none"
                )
        if _is_total(rows[-1], name, self._labels):
            self._refuse(-1, "is the total of the others: remove that row")
        self.classes = list(classes or self._classes_found(name))

        indices = {parse(label): index for index, label in enumerate(self.classes)}
        is_score = len(self.classes) == 1
        for row, label in enumerate(self._labels):
            if not (isinstance(label, float) if is_score else label in indices):
                self._refuse(
                    row, "is not " + ("a number" if is_score else f"one of {', '.join(self.classes[:9])}")
                )
        self.targets = [float(label) if is_score else indices[label] for label in self._labels]
        pairs = zip(self._labels[::-1], self._texts[::-1], strict=True)
        self.spellings = {label: text for label, text in pairs if isinstance(label, str)}  # the first of each

    def _classes_found(self, column: str) -> list[str]:
        counts = Counter(self._labels)
        halves = (re.fullmatch(r"(\d+),(\d+)", text) for text in self._texts)
        has_decimal_commas = any(int(pair[1]) >= int(pair[2]) for pair in halves if pair)  # a list would rise
        for row, (text, label) in enumerate(zip(self._texts, self._labels, strict=True)):
            if label == plain_name(column) and counts[label] <= max(1, _STRAY * len(self._labels)):
                self._refuse(row, "repeats the header")
            parts = re.split(r"\s*[,;|]\s*|(?<=\d)\s+(?=\d)", text)
            is_list = parts[1:] and any(parse(part) in counts for part in parts)
            if is_list and isinstance(label, float) and not has_decimal_commas:
                self._refuse(row, "may be two labels, but a row takes one. For scores, give --regression")
            if re.fullmatch(r"\[.*,.*\]", text) or (is_list and isinstance(label, str)):
                self._refuse(row, f"looks like several labels, but a row takes one. {_OR_NAME_THEM}")

        words = self._rows_where(lambda label: isinstance(label, str))
        fractions = self._rows_where(lambda label: isinstance(label, float) and not label.is_integer())
        if 0 < len(words) < len(self._labels) and not fractions:
            numbers = self._rows_where(lambda label: isinstance(label, float))
            self._refuse(
                min(words, numbers, key=len)[0], f"is a word or number among the other kind. {_OR_NAME_THEM}"
            )
        if fractions:
            if len(fractions) < _STRAY * len(self._labels):
                self._refuse(fractions[0], "is a fraction among whole numbers. For scores, give --regression")
            return REGRESSION
        if len(counts) < 2:
            raise ValueError(f"{self._path}: every row has the same label")
        CLASSES.check(f"{self._path}: the number of classes", len(counts))
        if not words:
            self._check_negative(sorted(map(float, counts)))
        if len(self._labels) * _STRAY > len(counts) and (
            lone := self._rows_where(lambda label: counts[label] == 1)
        ):
            warnings.warn(f"{self._place(lone[0])} is a class of one row", stacklevel=1)
        return [label if isinstance(label, str) else str(int(label)) for label in sorted(counts)]

    def _check_negative(self, numbers: list[float]) -> None:
        """Data sets mark unlabelled rows with -1 or -100. But -1, 0 and 1 are also a scale."""
        if numbers[0] < 0 <= numbers[1] and numbers != [-1, 1]:
            row = self._labels.index(numbers[0])
            if numbers != [-1, 0, 1]:
                self._refuse(row, f"usually means no label. {_OR_NAME_THEM}")
            warnings.warn(f"{self._place(row)} is taken for a class, and not for no label", stacklevel=1)

    def _rows_where(self, holds: Callable[[Label], bool]) -> list[int]:
        return [row for row, label in enumerate(self._labels) if holds(label)]

    def _place(self, row: int) -> str:
        return f"{self._path}, line {self._lines[row]}: label {self._texts[row]!r:.60}"

    def _refuse(self, row: int, reason: str) -> NoReturn:
        raise ValueError(f"{self._place(row)} {reason}")


def _is_total(last: Row, column: str, labels: Sequence[Label]) -> bool:
    """A spreadsheet's last row, which has no text of its own and a sum or a mean for a label."""
    texts = {plain_name(text).rstrip(":") for name, text in last.values.items() if name != column}
    numbers = [label for label in labels if isinstance(label, float)]
    if not (texts and texts <= _TOTALS and len(numbers) == len(labels) > 2):
        return False
    total = sum(numbers[:-1])
    return any(math.isclose(numbers[-1], x, rel_tol=0.01) for x in (total, total / (len(numbers) - 1)))


def parse(text: str) -> Label:
    """A number if it is one, so that 1 and 1.0 are the same class."""
    number = text.replace(",", ".")
    return float(number) if _NUMBER.fullmatch(number) and math.isfinite(float(number)) else plain_name(text)
