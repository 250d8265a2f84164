import pytest

pytestmark = pytest.mark.mock_gpu


def test_rehearsal():
    from benchmarks import mock_host_time

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    times = mock_host_time.measure(rounds=1, image_size=32, **sizes)
    assert list(times) == ["attention", "add_layer_norm", "inference", "training"]
    assert all(ours > 0 and theirs > 0 for ours, theirs in times.values())
