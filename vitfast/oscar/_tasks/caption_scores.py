"""Caption metrics through pycocoevalcap, and the CIDEr-D that self-critical training takes as its reward."""

import contextlib
import io
import math
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from vitfast._extras import import_extra
from vitfast.oscar._data.images import reading
from vitfast.oscar._data.pickles import load_pickle

_NAMES = {"bleu": "BLEU", "meteor": "METEOR", "rouge": "ROUGE-L", "cider": "CIDEr", "spice": "SPICE"}
_LONGEST_GRAM, _SIGMA = 4, 6.0

Gram = tuple[str, ...]


def check_scorers() -> None:
    import_extra("pycocoevalcap.tokenizer.ptbtokenizer", "metrics")
    if shutil.which("java") is None:
        raise OSError("caption scores need Java, for COCO's tokenizer: install a Java runtime")


def caption_scores(
    captions: Mapping[str, str], references: Mapping[str, Sequence[str]], metrics: Iterable[str]
) -> dict[str, float]:
    tokenizer = import_extra("pycocoevalcap.tokenizer.ptbtokenizer", "metrics").PTBTokenizer()
    # Java reads a caption from each line, and takes more characters for line ends than "\n".
    texts = {
        key: [{"caption": " ".join(x.split())} for x in (c, *references[key])] for key, c in captions.items()
    }
    tokenized = tokenizer.tokenize(texts)
    if [len(tokenized.get(key, ())) for key in texts] != [len(lines) for lines in texts.values()]:
        raise OSError("COCO's tokenizer failed: see Java's message above")
    found, wanted = (
        {key: lines[part] for key, lines in tokenized.items()} for part in (slice(1), slice(1, None))
    )
    scores: dict[str, float] = {}
    for metric in metrics:
        scorer = getattr(import_extra(f"pycocoevalcap.{metric}.{metric}", "metrics"), metric.title())()
        with contextlib.redirect_stdout(io.StringIO()):
            score, _ = scorer.compute_score(wanted, found)
        if isinstance(score, list):
            scores |= {f"{_NAMES[metric]}-{order}": float(value) for order, value in enumerate(score, 1)}
        else:
            scores[_NAMES[metric]] = float(score)
    return scores


class _Weighted(NamedTuple):
    weights: dict[Gram, float]
    norms: list[float]  # for each length of gram
    words: int


class CiderD:
    """With the document frequencies of a whole training set, where pycocoevalcap takes those of its batch."""

    def __init__(self, frequencies: Mapping[Gram, float], documents: float) -> None:
        self._frequencies, self._log_documents = frequencies, math.log(documents)

    @classmethod
    def of(cls, references: Sequence[Sequence[str]]) -> Self:
        grams = ({gram for text in texts for gram in _grams(_words(text))} for texts in references)
        return cls(Counter(gram for image in grams for gram in image), len(references))

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = load_pickle(path)
        with reading(str(path), "document_frequency and ref_len, as in coco-train-words.p"):
            return cls(dict(stored["document_frequency"]), float(stored["ref_len"]))

    def __call__(self, captions: Sequence[str], references: Sequence[str]) -> list[float]:
        """The scores of one image's captions."""
        wanted = [self._weigh(text) for text in references]
        return [10 * fmean(_similarity(found, x) for x in wanted) for found in map(self._weigh, captions)]

    def _weigh(self, text: str) -> _Weighted:
        words, weights, squares = _words(text), {}, [0.0] * _LONGEST_GRAM
        for gram, count in Counter(_grams(words)).items():
            weights[gram] = count * (self._log_documents - math.log(max(1, self._frequencies.get(gram, 0))))
            squares[len(gram) - 1] += weights[gram] ** 2
        return _Weighted(weights, [math.sqrt(square) for square in squares], len(words))


def _words(text: str) -> list[str]:
    return [*text.strip().removesuffix(".").split(), "<eos>"]


def _grams(words: list[str]) -> Iterable[Gram]:
    return (tuple(words[i : i + n]) for n in range(1, _LONGEST_GRAM + 1) for i in range(len(words) - n + 1))


def _similarity(found: _Weighted, wanted: _Weighted) -> float:
    total = 0.0
    for gram, weight in found.weights.items():
        if weight and (other := wanted.weights.get(gram)):
            total += min(weight, other) * other / (found.norms[len(gram) - 1] * wanted.norms[len(gram) - 1])
    return total / _LONGEST_GRAM * math.exp(-((found.words - wanted.words) ** 2) / (2 * _SIGMA**2))
