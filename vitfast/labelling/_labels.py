"""A table's column of labels, as classes or as scores. What could be read two ways is refused."""

import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

from vitfast.io import CLASSES, Row
from vitfast.labelling._names import Label, caseless, find_classes, meaning, plain_name

REGRESSION = ["score"]  # the labels of a head with one output

_MISSING = {"", "?", "-", "--", "nan", "na", "<na>", "n a", "#n a", "null", "unlabeled", "unlabelled"}
_TOTALS = {"", "total", "totals", "grand total", "sum", "average", "mean"}
_CODE = re.compile(r"0\d[\d.]*")  # nobody pads a score
_STRAY = 0.05  # of the rows: fewer than this, of another kind than the rest, are taken for a mistake
_OR_NAME_THEM = "Correct or remove such rows, or list the classes with --classes"


class LabelColumn:
    """With no `classes`, they are the labels as the table spells them, sorted; or `REGRESSION`, if the column
    is named score or its labels are numbers and not all whole. `targets` are then scores, and otherwise the
    classes' indices. `spellings` has the table's spelling of each class that was given in another.
    """

    def __init__(
        self, path: str | os.PathLike[str], name: str, rows: Sequence[Row], classes: Sequence[str] | None
    ) -> None:
        self._path, self._rows, self._texts = path, rows, [row.values[name] for row in rows]
        self._first_rows = {text: row for row, text in reversed(list(enumerate(self._texts)))}
        self._meanings = {text: meaning(text) for text in dict.fromkeys(self._texts)}
        self._labels = [self._meanings[text] for text in self._texts]
        classes = REGRESSION if classes is None and name == "score" else classes
        self._check_present(classes or ())
        if _is_total(rows[-1], name, self._labels):
            self._refuse(-1, "is the total of the others: remove that row")
        self.classes = list(classes or self._classes_found(name))
        self.spellings: dict[str, str] = {}
        values = self._scores() if len(self.classes) == 1 else self._indices()
        self.targets = [values[text] for text in self._texts]

    def _check_present(self, classes: Sequence[str]) -> None:
        known = set(map(meaning, classes))
        for text, label in self._meanings.items():
            place = f"{self._path}, {self._rows[self._first_rows[text]].place}"
            if label in _MISSING and label not in known:
                raise ValueError(f"{place}: the label is missing")
            if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) and text not in classes:
                raise ValueError(
                    f"{place}: the comma in {text!r} may mark decimals or thousands; write a point or none"
                )

    def _scores(self) -> dict[str, float]:
        for text, label in self._meanings.items():
            if isinstance(label, str):
                self._refuse(self._first_rows[text], "is not a number")
        return {text: float(label) for text, label in self._meanings.items()}

    def _indices(self) -> dict[str, float]:
        texts, indices = list(self._meanings), dict[str, float]()
        for text, index in zip(texts, find_classes(texts, self.classes), strict=True):
            if index is None:
                self._refuse(self._first_rows[text], f"is not one of {', '.join(self.classes[:9])}")
            indices[text], name = index, self.classes[index]
            if self.spellings.setdefault(name, text) != text or caseless(name) != caseless(text):
                warnings.warn(f"{self._place(self._first_rows[text])} is taken for {name!r}", stacklevel=1)
        self.spellings = {name: text for name, text in self.spellings.items() if name not in indices}
        return indices

    def _classes_found(self, column: str) -> list[str]:
        counts = Counter(self._labels)
        self._check_single(column, counts)
        are_codes = any(map(_CODE.fullmatch, self._meanings))
        words = self._rows_where(lambda label: isinstance(label, str))
        fractions = self._rows_where(lambda label: isinstance(label, float) and not label.is_integer())
        is_score = bool(fractions) and not are_codes
        if 0 < len(words) < len(self._labels) and not (fractions or are_codes):
            numbers = self._rows_where(lambda label: isinstance(label, float))
            self._refuse(
                min(words, numbers, key=len)[0], f"is a word or number among the other kind. {_OR_NAME_THEM}"
            )
        names = self._names(
            "For scores, give --regression; for codes, --classes" if is_score else _OR_NAME_THEM
        )
        if is_score:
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
        return [names[label] for label in sorted(counts, key=lambda label: (isinstance(label, str), label))]

    def _names(self, remedy: str) -> dict[Label, str]:
        """The first spelling of each meaning."""
        names: dict[Label, str] = {}
        for text, label in self._meanings.items():
            if caseless(first := names.setdefault(label, text)) != caseless(text):
                other = self._rows[self._first_rows[first]].place
                self._refuse(self._first_rows[text], f"may or may not be the {first!r} of {other}. {remedy}")
        return names

    def _check_single(self, column: str, counts: Counter[Label]) -> None:
        halves = (re.fullmatch(r"(\d+),(\d+)", text) for text in self._meanings)
        has_decimal_commas = any(int(pair[1]) >= int(pair[2]) for pair in halves if pair)  # a list would rise
        for text, label in self._meanings.items():
            row = self._first_rows[text]
            if label == plain_name(column) and counts[label] <= max(1, _STRAY * len(self._labels)):
                self._refuse(row, "repeats the header")
            parts = re.split(r"\s*[,;|]\s*|(?<=\d)\s+(?=\d)", text)
            is_list = parts[1:] and any(meaning(part) in counts for part in parts)
            if is_list and isinstance(label, float) and not has_decimal_commas:
                self._refuse(row, "may be two labels, but a row takes one. For scores, give --regression")
            if re.fullmatch(r"\[.*,.*\]", text) or (is_list and isinstance(label, str)):
                self._refuse(row, f"looks like several labels, but a row takes one. {_OR_NAME_THEM}")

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
        return f"{self._path}, {self._rows[row].place}: label {self._texts[row]!r:.60}"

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
