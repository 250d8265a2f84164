"""The half of test_worker.py that is a server: it loads, answers, forks, and prints its costs as JSON.

    python -m benchmarks.worker vitfast MODEL TOKENIZER_FILE

Each runtime imports only what it needs, and runs on one thread, as one worker among several would.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

Embed = Callable[[list[int]], list[float]]
TEXT = "A worker loads the model once, and then answers one request after another."
WORKERS, REQUESTS = (1, 4), 20


def with_vitfast(name: str, stamp: Callable[[str], None]) -> Embed:
    import torch
    from transformers import AutoModel

    torch.set_num_threads(1)
    model = AutoModel.from_pretrained(name, add_pooling_layer=False)
    stamp("loaded")
    import vitfast

    vitfast.freeze(model)
    return torch.inference_mode()(lambda ids: model(torch.tensor([ids]))[0].mean(1)[0].tolist())


def with_onnx_runtime(path: str, stamp: Callable[[str], None]) -> Embed:
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def embed(ids: list[int]) -> list[float]:
        row = np.array([ids])
        inputs = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
        return session.run(None, inputs)[0].mean(1)[0].tolist()

    return embed


def megabytes_with(workers: int, answer: Callable[[], object]) -> float:
    """Of this process and its workers, once each has served. A page that they share counts once."""
    (ready, say_ready), (stop, say_stop), children = os.pipe(), os.pipe(), []
    for _ in range(workers):
        if not (child := os.fork()):
            try:
                os.close(say_stop)
                for _ in range(REQUESTS):
                    answer()
                os.write(say_ready, b".")
                os.close(say_ready)
                os.read(stop, 1)
            finally:
                os._exit(0)
        children.append(child)
    os.close(say_ready)
    with open(ready, "rb") as served:
        assert len(served.read()) == workers, "a worker has failed"
    total = sum(map(megabytes_of, [os.getpid(), *children]))
    os.close(say_stop)
    for child in children:
        os.waitpid(child, 0)
    return total


def megabytes_of(process: int) -> float:
    """Its share of what it has written, and if it is the first, the pages of files that it has read.

    The plain proportional size would give part of torch's libraries to the process that runs the benchmarks.
    """
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()[1:]
    sizes = {name: int(size) for name, size, _ in map(str.split, lines)}
    files = sizes["Rss:"] - sizes["Anonymous:"] if process == os.getpid() else 0
    return (sizes["Pss_Anon:"] + files) / 1024


def main(runtime: str, model: str, tokenizer_file: str) -> None:
    from tokenizers import Tokenizer

    found: dict[str, object] = {}

    def stamp(name: str) -> None:
        found[name] = time.monotonic()

    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    embed = {"vitfast": with_vitfast, "ONNX Runtime": with_onnx_runtime}[runtime](model, stamp)

    def answer() -> list[float]:
        return embed(tokenizer.encode(TEXT).ids)

    found["answer"] = answer()
    stamp("answered")
    found["megabytes"] = [megabytes_with(workers, answer) for workers in WORKERS]
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
