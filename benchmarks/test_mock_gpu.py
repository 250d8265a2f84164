"""Host time on a mock GPU, where no kernel runs. These are not GPU results.

They show how quickly the CPU can queue a GPU's work, in bf16. A GPU that is faster than that sits idle.
"""

import json
import subprocess

import pytest

from tests.support import mock_gpu

pytestmark = pytest.mark.cpu_row


@pytest.fixture(scope="module")
def microseconds(tiny):
    if obstacle := "tests/benchmarks/test_mock_host_time.py rehearses it" if tiny else mock_gpu.obstacle():
        pytest.skip(obstacle)
    run = mock_gpu.run("-m", "benchmarks.mock_host_time", stdout=subprocess.PIPE, check=True)
    return json.loads(run.stdout)


@pytest.mark.parametrize(
    ("work", "name", "peer", "reach"),
    [
        ("attention", "`attention` under a key mask, 2 x 12 x 197 x 64", "SDPA", 1),
        ("add_layer_norm", "`add_layer_norm`, 394 x 768", "add, then `layer_norm`", 0.6),
        ("inference", "ViT-B/16 inference, batch 2", "transformers", 1.8),
        ("training", "ViT-B/16 forward + backward, batch 2", "transformers", 1.5),
        ("texts, inference", "BERT-base inference, a new token count at each step", "transformers", 1.8),
        (
            "texts, training",
            "BERT-base forward + backward, a new token count at each step",
            "transformers",
            1.5,
        ),
    ],
)
def test_host_time(record, microseconds, work, name, peer, reach):
    ours, theirs = microseconds[work]
    record(f"Mock GPU, host only: {name}", ours, "us", peers={peer: theirs})
    record(f"Mock GPU, host only: {name}, speed beside the peer's", theirs / ours, "x", at_least=reach)
