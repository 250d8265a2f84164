"""GLUE's metrics. A correlation with a constant is given as zero."""

import math
from collections.abc import Sequence

import numpy as np


def classification_metrics(predicted: Sequence[int], true: Sequence[int], classes: int) -> dict[str, float]:
    """Accuracy and Matthews' correlation; with two classes, also the F1 of the second."""
    found, wanted = np.asarray(predicted), np.asarray(true)
    guessed, actual = (np.bincount(labels, minlength=classes) / len(labels) for labels in (found, wanted))
    accuracy = np.mean(found == wanted)
    spread = math.sqrt((1 - guessed @ guessed) * (1 - actual @ actual))
    metrics = {"accuracy": float(accuracy), "matthews": _ratio(accuracy - guessed @ actual, spread)}
    if classes == 2:
        metrics["f1"] = _ratio(2 * np.mean(found * wanted), guessed[1] + actual[1])
    return metrics


def regression_metrics(predicted: Sequence[float], true: Sequence[float]) -> dict[str, float]:
    found, wanted = np.asarray(predicted), np.asarray(true)
    return {
        "pearson": _correlation(found, wanted),
        "spearman": _correlation(_ranks(found), _ranks(wanted)),
        "mse": float(np.mean((found - wanted) ** 2)),
    }


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) and np.ptp(y) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[group]


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else 0.0
