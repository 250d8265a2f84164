"""`vitfast bench --model`: one model as it is, fused, frozen in each precision, and in its peers."""

import copy
import time
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

import vitfast
from vitfast._bench.agreement import Agreement
from vitfast._bench.inputs import Sample, batches_for, evenly
from vitfast._bench.loading import Answers, load_model, pooling_of
from vitfast._bench.measure import medians
from vitfast._bench.peers import Way, peers_of
from vitfast._bench.quick import Setting
from vitfast.io import check_finite, check_memory
from vitfast.training import Batch

_SECONDS = 15


class Race(NamedTuple):
    rows: list[dict[str, Any]]  # one for each way to run the model
    work: str
    explanation: str  # of the frozen model


def race_model(name: str, setting: Setting, sample: Sample) -> Race:
    model = load_model(name, setting.dtype)
    batches = [_placed(batch, setting) for batch in batches_for(model, name, sample, setting.batch)]
    original = Answers(model.to(setting.device), pooling_of(name)).eval()
    ways: dict[str, Any] = {"transformers": original, **_our_ways(original, setting)}
    if (setting.device, setting.dtype) == ("cpu", torch.float32):
        ways |= peers_of(original, batches[0])

    kind, start = type(model).__name__, time.perf_counter()
    with torch.inference_mode():
        figures = _compare(ways, batches, _measure(model) if sample.path else None, sample.path or name)
        share = _SECONDS / 3 / (time.perf_counter() - start)  # of the batches, for three turns in the time
        timed = evenly(batches, max(1, int(share * len(batches))))
        times = medians([partial(_run, way, timed) for way in ways.values()], setting.device, _SECONDS)
    rows = [
        {"way": way, "ms": ms / len(timed), "ratio": times[0] / ms, **figures[way]}
        for way, ms in zip(ways, times, strict=True)
    ]
    count = sum(len(next(iter(batch.values()))) for batch in batches)
    work = f"{kind}, on {count} inputs from {sample.path}" if sample.path else f"{kind}, on random inputs"
    return Race(rows, work, vitfast.explain(ways["frozen"].model))


def _our_ways(original: Answers, setting: Setting) -> dict[str, Answers]:
    """Each has weights of its own, so that none slows another. No answer depends on a padded position."""
    options: dict[str, dict[str, Any]] = {"frozen": {}}
    if setting.dtype == torch.float32:
        options["frozen, bfloat16"] = {"precision": "bfloat16"}
    if setting.device == "cpu":
        options["frozen, int8"] = {"precision": "int8"}
    else:
        options["frozen, CUDA graphs"] = {"cuda_graphs": True}
    size = sum(weight.nbytes for weight in original.parameters())
    check_memory("a copy of the model for each way to run it", (len(options) + 2) * size, "the model's size")
    ways = {name: copy.deepcopy(original) for name in ("fused", *options)}
    vitfast.fuse(ways["fused"].model, skip_padding=True)
    for name, own in options.items():
        vitfast.freeze(ways[name].model, skip_padding=True, **own)
    return ways


def _measure(model: PreTrainedModel) -> str | None:
    kind = type(model).__name__
    if "QuestionAnswering" in kind:
        return None
    has_labels = "MaskedLM" in kind or ("Classifi" in kind and model.config.num_labels > 1)
    return "top_label" if has_labels else "neighbours"


def _compare(
    ways: dict[str, Way], batches: list[Batch], measure: str | None, source: str
) -> dict[str, dict[str, float]]:
    agreements = {name: Agreement(measure) for name in ways}
    for batch in batches:
        expected = None
        for name, way in ways.items():
            found = _rows(way(batch), batch)
            expected = check_finite(found, source) if expected is None else expected
            agreements[name].add(found, expected)
    return {name: agreement.figures() for name, agreement in agreements.items()}


def _rows(answers: Tensor, batch: Batch) -> Tensor:
    """One for each input, or for each real token."""
    mask = batch.get("attention_mask")
    return answers.flatten(0, -2) if answers.dim() == 2 or mask is None else answers[mask.bool()]


def _run(way: Way, batches: list[Batch]) -> None:
    for batch in batches:
        way(batch)


def _placed(batch: Batch, setting: Setting) -> Batch:
    return {
        name: values.to(setting.device, setting.dtype if values.is_floating_point() else None)
        for name, values in batch.items()
    }
