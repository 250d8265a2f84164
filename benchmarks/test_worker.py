"""The cost of a worker.

A new process serves all-MiniLM-L6-v2 in float32, from files that are on disk and in the system's cache.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download

from benchmarks.test_serving import MINILM, MINILM_ONNX, minilm
from benchmarks.worker import WORKERS
from vitfast._bench.measure import assert_agree

ROUNDS, PEER = 3, "ONNX Runtime"


def start(runtime, model):
    """What benchmarks/worker.py found, with its times counted from the start of the process."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.worker",
        runtime,
        model,
        hf_hub_download(MINILM, "tokenizer.json"),
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
    began = time.monotonic()
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment))
    return found | {name: found[name] - began for name in ("loaded", "answered") if name in found}


@pytest.mark.cpu_row
def test_worker(record, tiny):
    if tiny:
        pytest.skip("it needs downloads, and another runtime")
    pytest.importorskip("onnxruntime")
    minilm()  # which downloads it
    models = {"vitfast": MINILM, PEER: hf_hub_download(MINILM_ONNX, "onnx/model.onnx")}
    ours, theirs = zip(*([start(*pair) for pair in models.items()] for _ in range(ROUNDS)), strict=True)
    assert_agree(torch.tensor(ours[0]["answer"]), torch.tensor(theirs[0]["answer"]))

    def compare(name, unit, figure):
        own, peer = (statistics.median(map(figure, runs)) for runs in (ours, theirs))
        record(name, own, unit, peers={PEER: peer})

    compare("From the start of a process to its first answer", "s", lambda run: run["answered"])
    record(
        "Of that, what follows transformers' loading: `import vitfast`, `freeze` and the answer",
        statistics.median(run["answered"] - run["loaded"] for run in ours),
        "s",
    )
    for index, workers in enumerate(WORKERS):
        name = f"Memory of a server with {workers} forked worker{'s' * (workers > 1)}"
        compare(name, "MB", lambda run, index=index: run["megabytes"][index])
