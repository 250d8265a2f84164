"""Load, freeze, fork, serve."""

import subprocess
import sys

import pytest

SERVER = """
import os, signal, sys, torch, transformers, vitfast

torch.set_num_threads(2)
config = transformers.BertConfig(
    vocab_size=50, hidden_size=256, intermediate_size=1024, num_attention_heads=4, num_hidden_layers=2
)
transformers.BertModel(config).save_pretrained(sys.argv[1])
ids = torch.randint(50, (2, 60))
models = [
    vitfast.freeze(transformers.AutoModel.from_pretrained(sys.argv[1]), precision=precision)
    for precision in (None, "bfloat16", "int8")
]
vitfast.ops.PackedWeight.__init__ = None  # a worker that packed would have a copy of its own


def answers():
    return torch.stack([model(ids).last_hidden_state for model in models]).numpy().tobytes()


def answers_of_a_worker():
    reading, writing = os.pipe()
    if not os.fork():
        signal.alarm(60)  # it would hang in its first parallel region
        with open(writing, "wb") as pipe:
            pipe.write(answers())
        os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        found = pipe.read()
    assert os.wait()[1] == 0
    return found


before_any_call, own, after_a_call = answers_of_a_worker(), answers(), answers_of_a_worker()
assert before_any_call == own == after_a_call == answers()
"""


@pytest.mark.slow
def test_a_worker_serves_from_its_parents_packed_weights(tmp_path):
    subprocess.run([sys.executable, "-c", SERVER, tmp_path], check=True, timeout=240)
