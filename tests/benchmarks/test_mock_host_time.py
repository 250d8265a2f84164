import pytest

pytestmark = pytest.mark.mock_gpu
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def test_rehearsal():
    from benchmarks import mock_host_time

    times = mock_host_time.measure(rounds=1, image_size=32, **SIZES)
    assert len(times) == 6
    assert all(ours > 0 and theirs > 0 for ours, theirs in times.values())


def test_the_encoder_packs_a_new_number_of_tokens_at_each_step(monkeypatch):
    from benchmarks import mock_host_time
    from tests.support.mock_gpu import device
    from vitfast.ops._add_layer_norm import triton

    rows, counts = (
        set(),
        [int(mock_host_time.padded_batch(i)[2].sum()) for i in range(mock_host_time.BATCHES)],
    )
    assert len(set(counts)) == len(counts)
    monkeypatch.setattr(triton, "forward", lambda problem, *_: rows.add(len(problem.x)))
    with device.dry():
        ours, _ = mock_host_time.works(image_size=32, **SIZES)["texts, inference"]
        for _ in range(3):
            ours()
    assert set(counts[:3]) <= rows
